"""Implements `start_from`: finds the checkpoint that a run starts from, and copies it to the run.

`origin_for` resolves `start_from` to a run's checkpoint, a model or a folder before the run is
claimed. After the claim, `copy` commits those files as the run's first checkpoint.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from relight.errors import Refused, RunNotFound
from relight.job.model import Job
from relight.run.model import Commit, File, Parent, Run
from relight.run.records import Committed
from relight.storage import checkpoints, models, paths, pieces, transfer
from relight.storage.runlog import reader
from relight.storage.runlog.log import Log
from relight.storage.store import Store

STATE_MANIFEST = "state.json"


Receive = Callable[[Parent, Store, Sequence[File]], Run]


class Origin(NamedTuple):
    """The checkpoint that a fork copies."""

    parent: Parent
    """Where the checkpoint comes from. If no step was named and a live run retires this checkpoint
    before the copy, that run's newest checkpoint is copied instead."""
    read: Callable[[Receive], Run]
    """Calls its argument with the parent, its folder and its files. A live run's files are held."""


def origin_for(storage: Store, job: Job, run: Run | None) -> Origin | None:
    """Return what to copy, or None if the job has no `start_from` or the run has a checkpoint."""
    if not job.start_from or (run and checkpoints.stored(run)):
        return None
    name, at, number = job.start_from.rpartition("@")
    if not (at and (number == "latest" or (number.isdecimal() and len(number) < 19))):
        name, number = job.start_from, ""
    if "/" in name:
        folder = pieces.WholeFiles(storage.elsewhere(name))
        return _of_folder(folder, int(number) if number.isdecimal() else None)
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
    """Copy the parent's files into the run, and commit them.

    The commit has no metrics, since a score reached with other settings could make it the best.
    """

    def receive(parent: Parent, source: Store, files: Sequence[File]) -> Run:
        folder = paths.checkpoint_folder(log.term, 0, parent.step, 0)
        transfer.copy(source, files, log.store.at(folder))
        commit = Commit(step=parent.step, attempt=0, folder=folder, files=tuple(files))
        new_parent = None if parent == origin.parent else parent
        return log.append(Committed(commit=commit, parent=new_parent))

    return origin.read(receive)


def _of_run(storage: Store, run_id: str, step: int | None) -> Origin:
    """Find a run's checkpoint. A sweep means its best trial, unless it has that step itself.

    A sweep has a checkpoint of its own only if its job has a `start_from`.
    """
    run = reader.existing(storage, run_id)
    if step not in [commit.step for commit in run.checkpoints]:
        run = reader.existing_or_best(storage, run_id)
    parent = _parent(run, found := _chosen(run, step))
    if found.folder is None:  # it was saved as a URL, which retention never deletes
        source, files = checkpoints.files_of(storage, run, found)
        return Origin(parent, lambda receive: receive(parent, source, files))

    def read(receive: Receive) -> Run:
        def copy_commit(run: Run, commit: Commit) -> Run:
            return receive(_parent(run, commit), *checkpoints.files_of(storage, run, commit))

        def choose(run: Run) -> Commit:
            return next((c for c in run.checkpoints if c.index == found.index), _chosen(run, step))

        return checkpoints.read_chosen(storage, run, choose, copy_commit)

    return Origin(parent, read)


def _chosen(run: Run, step: int | None) -> Commit:
    if not run.checkpoints and step is None:
        raise Refused(f"Run {run.run_id} has no checkpoint to start from.")
    return run.checkpoints[-1] if step is None else checkpoints.at_step(run, step)


def _parent(run: Run, commit: Commit) -> Parent:
    return Parent(source=run.run_id, step=commit.step, run_id=run.run_id)


def _of_model(storage: Store, source: str) -> Origin:
    model = models.named(storage, source)
    parent = Parent(source=f"{model.name}@{model.version}", step=model.step, run_id=model.run_id)
    folder = storage.at(models.folder_of(model))
    return Origin(parent, lambda receive: receive(parent, folder, model.files))


def _of_folder(folder: pieces.WholeFiles, step: int | None) -> Origin:
    if not (files := folder.survey()):
        raise Refused(f"start_from: {folder.url} is not a folder with files. Correct the path.")
    if paths.record(0) in (file.name for file in files):
        raise Refused(f"start_from: {folder.url} holds a whole run. Give its id, {folder.name}.")
    if step is None:
        with suppress(ValueError, TypeError, KeyError):
            step = int(json.loads(folder.read(STATE_MANIFEST) or b"")["step"])
    parent = Parent(source=folder.url, step=max(step or 0, 0))
    return Origin(parent, lambda receive: receive(parent, folder, files))
