"""Writing a run's log. Every record competes for the next index, which fences off old owners."""

import threading
import uuid

from relight.schema import bounds, history
from relight.schema.errors import Replaced, StorageError
from relight.schema.records import Claimed, Deleted, Entry, Record, format_of
from relight.schema.run import OwnerInfo, Run, Status, now
from relight.storage import paths
from relight.storage.best_effort import best_effort
from relight.storage.runlog import checksummed, reader
from relight.storage.store import Store

SUMMARY_EVERY = 10


class Log:
    """Appends records for one owner. `lease.claim` makes it, and its first record is the claim."""

    def __init__(self, store: Store, run: Run) -> None:
        self.store = store
        self.run = run
        self.term = run.log_length
        self.lock = threading.RLock()
        """Held by whoever decides on a record by what the run is, until it is appended."""
        self.pinned: set[int] = set()
        """The commits that are being evaluated, and so must not be retired."""
        self._unsettled: tuple[Entry, bytes] | None = None
        self._replaced: str | None = None

    def append(self, record: Record) -> Run:
        """Add the record, and return the run with it.

        After a `StorageError` the record may or may not be stored. The next append writes it
        first, and does not write it twice if it is given the same record again.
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
        # Read back before it is written: the owner applies what readers will, and never stores
        # a record that they would refuse.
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
                reader.write_summary(store, self.run)  # a claim slipped in since the end

    def _why_replaced(self, entry: Entry) -> str:
        when = f"at {entry.at:%Y-%m-%d %H:%M:%S %Z}"
        if isinstance(entry.record, Claimed):
            what = f"was taken over by {who(entry.record.owner)} {when}"
        else:
            what = f"was {entry.record.kind.replace('_', ' ')} by another process {when}"
        return f"Run {self.run.run_id} {what}, so this process stops and adds nothing to it."


def who(owner: OwnerInfo | None) -> str:
    if owner is None:
        return "an unknown process"
    user = f" of {owner.user}" if owner.user else ""
    flow_run = f" (Prefect flow run {owner.flow_run_id})" if owner.flow_run_id else ""
    return f"process {owner.pid}{user} on {owner.host}{flow_run}"
