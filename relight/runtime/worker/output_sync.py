"""When a worker stores its node's working copy: during and after each attempt, and at its end."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from relight import bounds
from relight.errors import Error, RelightError
from relight.job.model import Job
from relight.runtime.files import scratch
from relight.runtime.files.working_copy import WorkingCopy
from relight.runtime.protocol.channel import Channel
from relight.runtime.protocol.messages import Failed, OutputsStored
from relight.runtime.worker.outbox import Outbox
from relight.storage import paths
from relight.storage.store import Store
from relight.training.session import Context

LAST_TRIES = 3


class OutputSync:
    def __init__(self, copy: WorkingCopy, run_store: Store, outbox: Outbox) -> None:
        self._copy, self._store, self._outbox = copy, run_store, outbox
        self._attempt_over = threading.Event()

    def try_to_store(self) -> None:
        with suppress(RelightError, OSError):  # the end of the attempt tries again, and reports
            self._copy.store(self._store)

    def store_leftovers(self) -> None:
        """Store what earlier workers of this run left on the node, before any node restores."""
        self.try_to_store()
        for folder in scratch.abandoned(self._copy.folder.parents[1]):
            with suppress(RelightError, OSError, ValueError):
                if (copy := WorkingCopy(folder)).is_of(self._store.url):
                    copy.store(self._store)

    def before_attempt(self, context: Context) -> None:
        """Returns once the copy holds what earlier attempts wrote, on whichever node."""
        self._copy.restore(self._store, context)

    def during_attempt(self) -> None:
        """So that a node which is lost without a notice takes only seconds of files along."""
        self._attempt_over.set()
        self._attempt_over = over = threading.Event()

        def keep_storing() -> None:
            busy_s = 0.0
            # A folder of many files is looked at less often.
            while not over.wait(bounds.OUTPUT_SYNC_S + 20 * busy_s):
                began = time.thread_time()
                self.try_to_store()
                busy_s = min(time.thread_time() - began, 1)

        self._outbox.in_background(keep_storing)

    def after_attempt(self) -> None:
        self._attempt_over.set()

        def store() -> None:
            try:
                left = self._copy.store(self._store)
                self._outbox.put(OutputsStored(left=str(left) if left else None))
            except (RelightError, OSError) as error:
                where = f"{os.uname().nodename} in {self._copy.folder}"
                self._outbox.put(
                    OutputsStored(unstored=f"The newest files stay on {where}: {error}")
                )
            except Exception as exception:
                self._outbox.put(Failed(Error.of(exception, "bug")))
                self._outbox.put(OutputsStored())

        self._outbox.in_background(store)


def store_after_worker(
    fd: int, folder: Path, job: Job, run_id: str, env: Mapping[str, str]
) -> None:
    """Run in a process that outlives the worker, which Ray kills when the controller dies."""
    Channel(fd).receive()
    os.environ.clear()
    os.environ.update(env)
    copy = WorkingCopy(folder)
    for _ in range(LAST_TRIES):
        if not folder.exists():
            return
        time.sleep(bounds.LAST_OUTPUT_SYNC_S)  # for the trainer to die, and so to close its files
        with suppress(RelightError, OSError):
            if not copy.has_unstored_files():
                break
            timeout_s = job.failure.storage_timeout_s
            store = Store(job.storage, job.storage_options, timeout_s=timeout_s).at(run_id)
            if store.read(paths.record(0)) is not None:  # or the run has been deleted
                copy.store(store)
    scratch.sweep(folder.parent)
