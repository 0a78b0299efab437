"""Chooses the one checkpoint that all ranks of an attempt restore.

`loop.py` calls `choose` at each launch. A pending save that is whole in the workers' memory comes
before the checkpoints in the log. A damaged checkpoint is set aside, and the one before is used.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from relight.errors import CheckpointDamaged, Refused
from relight.run.attempt import RestoredFrom
from relight.run.model import Commit, ModelInfo, Run
from relight.run.records import Damaged
from relight.runtime.controller.checkpointing.pending import PendingSaves
from relight.runtime.protocol.messages import Source
from relight.storage import checkpoints, models
from relight.storage.runlog.log import Log
from relight.storage.store import Store


class RestorePoint(NamedTuple):
    commit: Commit
    source: Source
    restored_from: RestoredFrom

    def in_log(self, run: Run) -> Commit | None:
        """Its commit as the log has it, or None if the save is still pending or was dropped."""
        if self.source.is_stored:
            return self.commit
        return next((c for c in run.checkpoints if c.folder == self.commit.folder), None)


def choose(log: Log, pending: PendingSaves, warn: Callable[[str], None]) -> RestorePoint | None:
    """Choose the newest whole save, whether or not it is committed yet."""
    save = pending.newest
    commit = save.as_commit() if save else _held(log.run, pending) or _newest_stored(log, warn)
    if commit is None:
        return None
    held = save or pending.last_committed
    holders = pending.holders_of(held) if held and held.folder == commit.folder else ()
    source = replace(source_of(log.run, commit), holders=holders, is_stored=not save)
    if commit.rescued_from and held and commit.attempt == len(log.run.attempts):
        return RestorePoint(commit, source, commit.rescued_from)
    return RestorePoint(commit, source, "memory" if save else "storage")


def source_of(run: Run, commit: Commit) -> Source:
    """Describe a commit in the form that a worker needs in order to fetch its files."""
    folder = commit.folder and f"{run.run_id}/{commit.folder}"
    url = f"{run.url}/{commit.folder}" if folder else commit.url
    return Source(commit.step, commit.metrics, url, folder, commit.files)


def _held(run: Run, pending: PendingSaves) -> Commit | None:
    """Return the newest checkpoint, unchecked, if it borrows and the workers may still hold it.

    A missing shared file would have every checkpoint set aside. But the attempt can restore this
    one from memory, and its first save then repairs the file.
    """
    save = pending.last_committed
    if not (save and save.borrows and pending.holders_of(save)):
        return None
    return next((commit for commit in run.checkpoints[-1:] if commit.folder == save.folder), None)


def _newest_stored(log: Log, warn: Callable[[str], None]) -> Commit | None:
    """Return the newest checkpoint whose files have the right sizes. The fetch checks hashes."""
    while kept := log.run.checkpoints:
        if not (problems := checkpoints.problems(log.store, kept[-1], hashes=False)):
            return kept[-1]
        set_aside(log, kept[-1], "; ".join(problems[:3]), warn)
    if damaged := [aside for aside in log.run.set_aside if aside.reason == "damaged"]:
        raise CheckpointDamaged(
            f"Every checkpoint of {log.run.run_id} is damaged (step {damaged[0].commit.step}: "
            f"{damaged[0].problem}). Put the files back and resume, or start over with "
            "`relight resume --from-step 0`."
        )
    return None


def set_aside(log: Log, commit: Commit, problem: str, warn: Callable[[str], None]) -> None:
    """Record in the log that a checkpoint is damaged, and warn the user."""
    kept = log.append(Damaged(commit=commit.index, problem=problem)).checkpoints
    then = f" Falling back to step {kept[-1].step}." if kept else ""
    warn(f"The checkpoint at step {commit.step} is damaged: {problem.rstrip('.')}.{then}")


def check_step(storage: Store, run: Run | None, step: int) -> None:
    """Refuse a `from_step` that the run could not go on from."""
    stored = checkpoints.stored(run) if run else []
    at_step = [commit for commit in stored if commit.step == step]
    if not (run and at_step):
        if step != 0:
            steps = ", ".join(map(str, sorted({0, *(commit.step for commit in stored)})))
            raise Refused(f"The run has no checkpoint at step {step}. Choose one of: {steps}.")
    elif problems := checkpoints.problems(storage.at(run.run_id), at_step[-1], hashes=False):
        raise Refused(f"The checkpoint at step {step} is damaged: {problems[0]}. Choose another.")


def baseline(storage: Store, run: Run) -> Source | None:
    """Return the promoted model that the run is compared with, if it has one."""
    if run.baseline_version is None:
        return None
    model: ModelInfo | None = models.read_model(storage, run.name, run.baseline_version)
    if model is None:
        return None
    return Source(model.step, model.metrics, model.url, models.folder_of(model), model.files)
