"""`start_from`: finds the checkpoint that a run begins from, and makes a copy the run's own."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from relight.schema.errors import Refused, RunNotFound
from relight.schema.job.model import Job
from relight.schema.records import Committed
from relight.schema.run import Commit, File, Parent, Run
from relight.storage import checkpoints, models, paths, transfer
from relight.storage.runlog import reader
from relight.storage.runlog.log import Log
from relight.storage.store import Store

STATE_MANIFEST = "state.json"


class Origin(NamedTuple):
    """The files that a fork copies, and the parent that it records."""

    parent: Parent
    folder: Store
    files: Sequence[File]


def origin_for(storage: Store, job: Job, run: Run | None) -> Origin | None:
    """What is to be copied, if the job has a `start_from` and its run no checkpoint yet."""
    if not job.start_from or (run and checkpoints.stored(run)):
        return None
    name, at, number = job.start_from.rpartition("@")
    if not (at and (number == "latest" or (number.isdecimal() and len(number) < 19))):
        name, number = job.start_from, ""
    if "/" in name:
        return _of_folder(storage.elsewhere(name), int(number) if number.isdecimal() else None)
    if number == "latest":  # a run's newest checkpoint, unless there is such a model
        is_model = models.read_model(storage, name) or not reader.load(storage.at(name))
        return _of_model(storage, job.start_from) if is_model else _of_run(storage, name, None)
    try:
        return _of_run(storage, name, int(number) if number else None)
    except RunNotFound:
        if not models.read_model(storage, name):
            raise
    return _of_model(storage, f"{name}@{number or 'latest'}")


def copy(log: Log, origin: Origin) -> Run:
    """Copy the files and commit them, with no metrics: a score from other settings could win."""
    folder = paths.checkpoint_folder(log.term, 0, origin.parent.step, 0)
    transfer.copy(origin.folder, origin.files, log.store.at(folder))
    commit = Commit(step=origin.parent.step, attempt=0, folder=folder, files=tuple(origin.files))
    return log.append(Committed(commit=commit))


def _of_run(storage: Store, run_id: str, step: int | None) -> Origin:
    """A sweep's id means its best trial, but for the step of its own `start_from`."""
    run = reader.existing(storage, run_id)
    if step not in [commit.step for commit in run.checkpoints]:
        run = reader.existing_or_best(storage, run_id)
    if not run.checkpoints and step is None:
        raise Refused(f"Run {run_id} has no checkpoint to start from.")
    commit = run.checkpoints[-1] if step is None else checkpoints.at_step(run, step)
    parent = Parent(source=run.run_id, step=commit.step, run_id=run.run_id)
    return Origin(parent, *checkpoints.files_of(storage, run, commit))


def _of_model(storage: Store, source: str) -> Origin:
    model = models.named(storage, source)
    parent = Parent(source=f"{model.name}@{model.version}", step=model.step, run_id=model.run_id)
    return Origin(parent, storage.at(models.folder_of(model)), model.files)


def _of_folder(folder: Store, step: int | None) -> Origin:
    if not (files := transfer.survey(folder)):
        raise Refused(f"start_from: {folder.url} is not a folder with files. Correct the path.")
    if paths.record(0) in (file.name for file in files):
        raise Refused(f"start_from: {folder.url} holds a whole run. Give its id, {folder.name}.")
    if step is None:
        with suppress(ValueError, TypeError, KeyError):
            step = int(json.loads(folder.read(STATE_MANIFEST) or b"")["step"])
    return Origin(Parent(source=folder.url, step=max(step or 0, 0)), folder, files)
