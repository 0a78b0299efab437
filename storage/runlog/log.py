"""Appends records to a run's log, on behalf of its owner.

Each record is a file that is created atomically at the next index. A new owner's claim takes the
index that the old owner would write next, so the old owner's next append fails with `Replaced`.
"""

import threading
import uuid

from relight import bounds
from relight.errors import Replaced, StorageError
from relight.run import history
from relight.run.model import OwnerInfo, Run, Status, now
from relight.run.records import Claimed, Deleted, Entry, Record, format_of
from relight.storage import paths
from relight.storage.best_effort import best_effort
from relight.storage.runlog import checksummed, reader
from relight.storage.store import Store

SUMMARY_EVERY = 10


class Log:
    """One owner's handle on the log. `lease` creates it, and its first record is the claim."""

    def __init__(self, store: Store, run: Run) -> None:
        self.store = store
        self.run = run
        self.term = run.log_length
        self.lock = threading.RLock()
        """Hold this lock from reading `run` until appending a record that depends on it."""
        self.pinned: set[int] = set()
        """The log indexes of the checkpoints that are being evaluated, and must not be retired."""
        self._unsettled: tuple[Entry, bytes] | None = None
        self._replaced: str | None = None

    def append(self, record: Record) -> Run:
        """Append the record, and return the updated run.

        After a `StorageError` the record may or may not be stored. The next append finishes that
        write first, and does not store the record twice if it is given the same one again.
        """
        with self.lock:
            entry, data = self._encode(record)
            if not (self._unsettled and self._unsettled[0].record == entry.record):
                self.settle()
                self._unsettled = entry, data
            return self.settle()

    def settle(self) -> Run:
        """Finish an append whose result is unknown, so that `run` is exactly what is stored."""
        with self.lock:
            if self._unsettled:
                self._write(*self._unsettled)
            if self._replaced:
                raise Replaced(self._replaced)
            return self.run

    def check(self, store: Store | None = None) -> None:
        """Raise `Replaced` if another owner has claimed the run. Never waits for an append."""
        index = self.run.log_length
        while entry := reader.read_entry(store or self.store, index):
            if entry.term != self.term:
                raise Replaced(self._why_replaced(entry))
            index += 1

    def _encode(self, record: Record) -> tuple[Entry, bytes]:
        format, nonce = format_of(record), uuid.uuid4().hex
        entry = Entry(format=format, term=self.term, nonce=nonce, at=now(), record=record)
        data = checksummed.encode(entry)
        # Decode the record before it is written. The owner then applies exactly what readers will
        # see, and never stores a record that they would reject.
        name = f"The new {record.kind} record of {self.run.run_id}"
        return checksummed.decode(Entry, data, name), data

    def _write(self, entry: Entry, data: bytes) -> None:
        index = self.run.log_length
        if not self.store.create(paths.record(index), data):
            if (winner := reader.read_entry(self.store, index)) is None:
                raise StorageError(f"{self.store.url} was deleted while a record was written.")
            self._unsettled, self._replaced = None, self._why_replaced(winner)
            return
        self.run, self._unsettled = history.apply(self.run, entry), None
        ended = self.run.status != Status.RUNNING
        due = ended or index == self.term or self.run.log_length % SUMMARY_EVERY == 0
        if due and not isinstance(entry.record, Deleted):
            self._summarise(final=ended)

    def _summarise(self, *, final: bool) -> None:
        store = self.store.within(bounds.SUMMARY_WRITE_S)
        with best_effort(f"write the summary of {self.run.run_id}"):
            reader.write_summary(store, self.run, final=final)
            if final and store.read(paths.record(self.run.log_length)) is not None:
                reader.write_summary(store, self.run)  # not final: the run was claimed again

    def _why_replaced(self, entry: Entry) -> str:
        when = f"at {entry.at:%Y-%m-%d %H:%M:%S %Z}"
        if isinstance(entry.record, Claimed):
            what = f"was taken over by {who(entry.record.owner)} {when}"
        else:
            what = f"was {entry.record.kind.replace('_', ' ')} by another process {when}"
        return f"Run {self.run.run_id} {what}, so this process stops and adds nothing to it."


def who(owner: OwnerInfo | None) -> str:
    """Describe the owner's process for a message."""
    if owner is None:
        return "an unknown process"
    user = f" of {owner.user}" if owner.user else ""
    flow_run = f" (Prefect flow run {owner.flow_run_id})" if owner.flow_run_id else ""
    return f"process {owner.pid}{user} on {owner.host}{flow_run}"
