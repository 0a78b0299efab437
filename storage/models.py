"""Promoted models: copies of checkpoints, which outlive their runs."""

import logging
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, PrivateAttr

from relight.schema.data import Metrics
from relight.schema.errors import CheckpointDamaged, Refused, StorageError
from relight.schema.job.project import project_of
from relight.schema.run import Commit, ModelInfo, Run, inside, now
from relight.schema.wording import listed
from relight.storage import code, paths, transfer
from relight.storage.best_effort import best_effort
from relight.storage.checkpoints import at_step, files_of
from relight.storage.export import export
from relight.storage.runlog import checksummed, reader
from relight.storage.runlog.checksummed import Versioned
from relight.storage.store import Storage, Store, opened

logger = logging.getLogger(__name__)


class Model(ModelInfo):
    """One version of a promoted model."""

    _files: Store | None = PrivateAttr(None)

    def fetch(self, dest: str | os.PathLike[str]) -> Path:
        """Download its files, checked, into a new or empty folder."""
        return export(self._files or Store(self.url), self.files, dest)

    def __getstate__(self) -> dict[Any, Any]:
        """A pickle holds neither the connection nor its credentials."""
        return {**super().__getstate__(), "__pydantic_private__": {"_files": None}}


class Version(Versioned):
    """The file whose creation promotes a model."""

    folder: Annotated[str, AfterValidator(inside)]
    """Under the model's `files/`. Its unique name is this file's nonce."""
    model: ModelInfo


class _Candidate(NamedTuple):
    draft: ModelInfo
    files: Store
    code: Store


def read_model(
    storage: Storage,
    name: str,
    version: int | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Model | None:
    """The latest version of the model, or the one named. None if there is none."""
    home = _home(opened(storage, storage_options), name)
    return _read(home, _latest(home) if version is None else version)


def named(storage: Store, source: str) -> Model:
    """The model that `NAME@latest` or `NAME@7` stands for."""
    name, _, version = source.rpartition("@")
    if version != "latest" and not (version.isdecimal() and len(version) <= 10):
        raise Refused(
            f"{source} names no version: write {name}@latest, or a number as in {name}@7."
        )
    if model := read_model(storage, name, None if version == "latest" else int(version)):
        return model
    if latest := read_model(storage, name):
        hint = f"The latest version is {latest.version}."
    else:
        hint = f"None was promoted. It has: {listed(name, storage.names(paths.MODELS))}."
    raise Refused(f"There is no model {source} in {storage.url}. {hint}")


def code_of(storage: Store, model: ModelInfo) -> Store:
    return _home(storage, model.name).at(paths.CODE)


def folder_of(model: ModelInfo) -> str:
    """Where its files are, relative to the storage."""
    return f"{paths.MODELS}/{model.name}/files/{model.url.rpartition('/')[2]}"


def publish(
    storage: Store, run: Run, commit: Commit, *, after: int | None, metrics: Metrics | None = None
) -> Model | None:
    """Promote the checkpoint, unless the latest version is no longer `after`."""
    candidate = _candidate_of(storage, run, commit, commit.metrics if metrics is None else metrics)
    return _publish(_home(storage, run.name), candidate, (after or 0) + 1)


def promote(
    storage: Storage,
    run_id: str,
    *,
    step: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Model:
    """Make a run's checkpoint the latest model, whatever its score. Also the way to roll back."""
    storage = opened(storage, storage_options)
    candidate = _candidate(storage, run_id, step)
    home = _home(storage, candidate.draft.name)
    while not (model := _publish(home, candidate, _latest(home) + 1)):
        continue
    return model


def _candidate(storage: Store, run_id: str, step: int | None) -> _Candidate:
    try:
        run = reader.existing_or_best(storage, run_id)
        commit = _best_or_newest(run) if step is None else at_step(run, step)
    except Refused:  # the run or the checkpoint is gone, but a copy may have been promoted before
        for model in _versions(storage):
            if model.run_id == run_id and step in (None, model.step):
                return _Candidate(model, storage.at(folder_of(model)), code_of(storage, model))
        raise
    return _candidate_of(storage, run, commit, commit.metrics)


def _best_or_newest(run: Run) -> Commit:
    """Choose the best checkpoint by the recorded job's rule, or else the newest."""
    if not run.checkpoints:
        raise Refused(f"Run {run.run_id} has no checkpoint to promote.")
    return run.best_of(run.checkpoints) or run.checkpoints[-1]


def _candidate_of(storage: Store, run: Run, commit: Commit, metrics: Metrics) -> _Candidate:
    source, files = files_of(storage, run, commit)
    draft = ModelInfo(
        name=run.name,
        version=0,
        run_id=run.run_id,
        step=commit.step,
        metrics=metrics,
        url="",
        files=tuple(files),
        promoted_at=now(),
        code=run.code,
        config=run.job.get("config", {}),
        project=project_of(run.job),
    )
    return _Candidate(draft, source, code.folder_of(storage, run))


def _publish(home: Store, candidate: _Candidate, version: int) -> Model | None:
    draft, source, code_source = candidate
    if _latest(home) != version - 1:
        return None
    try:
        if draft.code:
            code.copy(code_source, draft.code, home.at(paths.CODE))
    except CheckpointDamaged as error:  # the weights are worth more than their provenance
        logger.warning("The model is promoted without its code: %s", error)
    folder = f"{version}-{uuid.uuid4().hex}"
    try:
        transfer.copy(source, draft.files, home.at(f"files/{folder}"))
    except BaseException as error:
        with best_effort("remove an unfinished copy of a model"):
            _remove(home, folder)
        # A rival that won meanwhile has swept this copy away.
        if isinstance(error, StorageError | CheckpointDamaged) and _latest(home) >= version:
            return None
        raise
    fields = {**dict(draft), "version": version, "url": "", "promoted_at": now()}
    record = Version(folder=folder, model=ModelInfo(**fields))
    if not home.create(f"versions/{paths.numbered(version)}", checksummed.encode(record)):
        _remove(home, folder)
        return None
    with best_effort(f"remove unused copies in {home.url}/files", level=logging.WARNING):
        for rival in home.names("files"):  # copies that lost, or whose process was killed
            if rival.startswith(f"{version}-") and rival != folder:
                _remove(home, rival)
    return _located(home, record)


def _remove(home: Store, folder: str) -> None:
    files = home.at(f"files/{folder}")
    files.remove(files.sizes())


def _versions(storage: Store) -> Iterator[Model]:
    """Every version of every model, the newest of each first."""
    for name in filter(paths.is_name, storage.names(paths.MODELS)):
        home = _home(storage, name)
        yield from filter(None, (_read(home, version) for version in reversed(_numbers(home))))


def _home(storage: Store, name: str) -> Store:
    paths.check_name(name, "model name")
    return storage.at(f"{paths.MODELS}/{name}")


def _numbers(home: Store) -> list[int]:
    return paths.numbers(home.names("versions"))


def _latest(home: Store) -> int:
    return max(_numbers(home), default=0)


def _read(home: Store, version: int) -> Model | None:
    path = f"versions/{paths.numbered(version)}"
    data = home.read(path) if 0 < version < 10**10 else None
    if data is None:
        return None
    return _located(home, checksummed.decode(Version, data, f"{home.url}/{path}"))


def _located(home: Store, record: Version) -> Model:
    """The model with the name and URL of the folder that it lies in, whatever its record says."""
    files = home.at(f"files/{record.folder}")
    model = Model(**{**dict(record.model), "name": home.name, "url": files.url})
    model._files = files
    return model
