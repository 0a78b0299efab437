"""A lock that lets one retraining of a model run at a time, even across Prefect servers.

The lock is a folder of numbered records, the newest of which names the run that holds it. There is
no release: the lock is free as soon as that run has no live owner.
"""

import logging
import time
import uuid

from relight.run.model import Run
from relight.storage import paths
from relight.storage.runlog import checksummed, reader
from relight.storage.runlog.checksummed import Unreadable, Versioned
from relight.storage.runlog.heartbeat import beat_interval_s
from relight.storage.runlog.lease import is_live
from relight.storage.store import Store

logger = logging.getLogger(__name__)


class LockRecord(Versioned):
    run_id: str
    nonce: str
    lease_s: float
    log_length: int
    """The length of the run's log when the lock was taken. A claim at this index or later came
    after the lock, which can thus be told without comparing clocks."""


def acquire_lock(storage: Store, name: str, run_id: str, lease_s: float) -> str | None:
    """Take the lock, before claiming the run. If a live run holds it, return that run's id."""
    paths.check_name(name, "model name")
    folder = storage.at(f"{paths.MODELS}/{name}/turns")
    while True:
        last = max(paths.numbers(folder.names()), default=0)
        if data := folder.read(paths.numbered(last)):
            holder = checksummed.decode(LockRecord, data, f"{folder.url}/{paths.numbered(last)}")
            if holder.run_id != run_id and _is_still_held(storage, holder):
                return holder.run_id
        # Even the current holder adds a record, since another run may be about to take over its
        # lapsed lock.
        run = _load(storage, run_id)
        length = run.log_length if run else 0
        record = LockRecord(
            run_id=run_id, nonce=uuid.uuid4().hex, lease_s=lease_s, log_length=length
        )
        if folder.create(paths.numbered(last + 1), checksummed.encode(record)):
            return None


def _is_still_held(storage: Store, record: LockRecord) -> bool:
    """Return whether the record's run still holds the lock, allowing it time to make its claim."""

    def claimed() -> bool:
        run = _load(storage, record.run_id)
        return run is not None and (run.deleted or run.term >= record.log_length)

    try:
        if not claimed():
            # The holder may be waiting for an earlier owner of its run to go silent. This check
            # takes as long as that wait, and the holder then gets one more lease to claim.
            if is_live(storage, record.run_id):
                return True
            deadline = time.monotonic() + record.lease_s
            while time.monotonic() < deadline and not claimed():
                time.sleep(beat_interval_s(record.lease_s))
        return is_live(storage, record.run_id)
    except Unreadable as error:  # one damaged run must not stop every later retraining
        logger.warning("The retraining lock is taken from run %s: %s", record.run_id, error)
        return False


def _load(storage: Store, run_id: str) -> Run | None:
    return reader.load(reader.run_folder(storage, run_id))
