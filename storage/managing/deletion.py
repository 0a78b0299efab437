"""Deletes a run, in such a way that a replaced owner cannot bring it back.

A `Deleted` record, the tombstone, is appended first, and then the files are removed. An owner that
was replaced may only be paused, and would carry on if the index of its next record became free. So
the claims at those indexes, the fences, stay in storage along with the tombstone.
"""

import time
import uuid
from contextlib import suppress

from relight import bounds
from relight.errors import RunIsLive, RunNotFound
from relight.run.model import Run, Status, Trial, now
from relight.run.records import Claimed, Deleted, Ended, Entry, Submitted
from relight.storage import paths
from relight.storage.runlog import checksummed, lease, reader
from relight.storage.runlog.checksummed import Unreadable
from relight.storage.runlog.heartbeat import Heartbeat, read_beat
from relight.storage.runlog.log import Log
from relight.storage.store import Store
from relight.storage.threads import each


def delete_run(storage: Store, run_id: str) -> None:
    store = reader.run_folder(storage, run_id)
    try:
        run = reader.load(store)
    except Unreadable:
        _write_tombstone_unclaimed(store, run_id)
    else:
        if run is None:
            raise reader.not_found(storage, run_id)
        if not run.deleted:
            _write_tombstone(storage, run_id)
    _clear(store)


def _write_tombstone(storage: Store, run_id: str) -> None:
    def record(run: Run | None) -> Claimed:
        if run is None:
            raise reader.not_found(storage, run_id)
        return lease.tidying(run)

    for trial in reader.existing(storage, run_id).trials:
        if trial.status != Status.RUNNING:  # somebody may have resumed it by hand
            with suppress(Unreadable):
                lease.refuse_if_seen_alive(storage, trial.run_id)
    log = lease.claim(storage, run_id, record)
    if log.run.trials:
        with Heartbeat(log):
            _delete_trials(storage, log)
    log.append(Deleted(fences=_fences(log.store, log.term)))


def _delete_trials(storage: Store, log: Log) -> None:
    """Delete a sweep's trials before the sweep, so that an interrupted delete can be repeated."""

    def delete(trial: Trial) -> None:
        with suppress(RunNotFound):
            run = None
            with suppress(Unreadable):
                run = reader.load(storage.at(trial.run_id))
            if run is None or run.deleted or run.sweep == log.run.run_id:
                delete_run(storage, trial.run_id)

    try:
        each(delete, log.run.trials, storage.workers)
    except RunIsLive:  # a trial was resumed a moment ago
        log.append(Ended(status=Status.ABORTED))
        raise


def _fences(store: Store, term: int) -> tuple[int, ...]:
    """Return the indexes of the claims, up to `term`, that replaced an owner in mid-run."""
    fences = []
    try:
        while term > 0:
            before = reader.needed_entry(store, term - 1)
            if not isinstance(before.record, Ended | Submitted):
                fences.append(term)
            term = min(before.term, term - 1)
    except Unreadable:
        fences += [*_possible_claims(store, below=term), term]
    return tuple(sorted(fences))


def _possible_claims(store: Store, below: int) -> list[int]:
    """Return the indexes under `below`, except 0, whose records are claims or are unreadable."""

    def is_not_a_claim(index: int) -> bool:
        with suppress(Unreadable):
            return not isinstance(reader.needed_entry(store, index).record, Claimed)
        return False

    indexes = paths.numbers(store.names(paths.LOG))
    return [index for index in indexes if 0 < index < below and not is_not_a_claim(index)]


def _write_tombstone_unclaimed(store: Store, run_id: str) -> None:
    """Write the tombstone at the next index of a log that is too damaged to be claimed."""
    live_owner_error = RunIsLive(
        f"Run {run_id} has a damaged log and a live owner. Stop that process."
    )
    term = max((int(name) for name in store.names("lease") if name.isdecimal()), default=0)
    if beat := read_beat(store, term):
        deadline = time.monotonic() + beat.lease_s
        while time.monotonic() < deadline:
            time.sleep(bounds.LEASE_POLL_S)
            if (latest := read_beat(store, term)) and latest.count != beat.count:
                raise live_owner_error
    index = max(paths.numbers(store.names(paths.LOG)), default=-1) + 1
    tombstone = Deleted(fences=(*_possible_claims(store, below=index), index))
    store.remove([paths.SUMMARY])
    entry = Entry(term=index, nonce=uuid.uuid4().hex, at=now(), record=tombstone)
    if not store.create(paths.record(index), checksummed.encode(entry)):
        raise live_owner_error


def _clear(store: Store) -> None:
    """Remove the run's files. The tombstone stays if there are fences, and otherwise goes last.

    An interrupted delete can therefore be repeated.
    """
    last = max(paths.numbers(store.names(paths.LOG)), default=0)
    tombstone = reader.read_entry(store, last)
    if tombstone is None or not isinstance(tombstone.record, Deleted):
        return  # another process has finished the deletion
    kept = {paths.record(index) for index in (*tombstone.record.fences, last)}
    store.remove([paths.SUMMARY])
    store.abort_uploads()
    store.remove(sorted(set(store.sizes()) - kept))
    if not tombstone.record.fences:
        store.remove(kept)
