"""What an owner does with storage, in short form."""

import itertools
import os
from collections.abc import Mapping
from typing import Any

from relight.job.sections import Checkpoints
from relight.run.attempt import Progress
from relight.run.model import Commit, OwnerInfo, Run, Status
from relight.run.records import Claimed, Ended
from relight.storage import checkpoints, paths, transfer
from relight.storage.runlog import lease
from relight.storage.runlog.log import Log
from relight.storage.store import Store

BRIEF_S = 0.05
"""A lease for owners that are meant to be taken for dead."""
LONG_S = 600
"""A lease that never lapses in a test, however busy the machine."""

_serials = itertools.count()


def own(
    storage: Store, run_id: str = "run", *, host: str = "here", lease_s: float = BRIEF_S, **job: Any
) -> Log:
    owner = OwnerInfo(host=host, pid=os.getpid(), flow="train", lease_s=lease_s)
    return lease.claim(storage, run_id, lambda _: Claimed(owner=owner, job={"name": "net", **job}))


def put(log: Log, step: int, files: Mapping[str, bytes] | None = None, **metrics: Any) -> Commit:
    """Upload a checkpoint, and leave it uncommitted."""
    files = {"weights": b"step %d" % step} if files is None else files
    views = {name: memoryview(data) for name, data in files.items()}
    folder = paths.checkpoint_folder(log.term, 1, step, next(_serials))
    transfer.upload(log.store, folder, views)
    described = tuple(transfer.describe(name, view) for name, view in views.items())
    return Commit(step=step, attempt=1, folder=folder, files=described, metrics=metrics)


def commit(log: Log, saved: Commit, pinned: int | None = None, **settings: Any) -> Commit:
    run = checkpoints.commit(log, saved, Progress(), Checkpoints(**settings), pinned=pinned)
    return run.checkpoints[-1]


def save(log: Log, step: int, files: Mapping[str, bytes] | None = None, **metrics: Any) -> Commit:
    return commit(log, put(log, step, files, **metrics))


def finish(log: Log, status: Status = Status.FINISHED) -> Run:
    return log.append(Ended(status=status))


def steps(run: Run) -> list[int]:
    return [commit.step for commit in run.checkpoints]


def folders(log: Log) -> set[str]:
    """The checkpoint folders that hold any file."""
    return {f"checkpoints/{path.split('/')[0]}" for path in log.store.sizes("checkpoints")}
