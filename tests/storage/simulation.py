"""Several owners race for one run, with a fault possible at every storage call.

The owners run the real code, each on a thread, but only one thread moves at a time and a seeded
generator picks which. No owner renews its lease, so any may be replaced at any moment.
"""

import random
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from relight import bounds
from relight.errors import Refused, Replaced, StorageError
from relight.job.sections import Checkpoints
from relight.run.attempt import Progress
from relight.run.model import Commit, OwnerInfo, Status
from relight.run.records import Claimed, Committed, Ended, Entry, Retired
from relight.storage import checkpoints, paths, pieces, sharing, transfer
from relight.storage.backends.base import Backend, Parts, Try
from relight.storage.runlog import lease, reader
from relight.storage.runlog.log import Log
from relight.storage.store import Store

T = TypeVar("T")

RUN = "/simulated/run"
SETTINGS = Checkpoints(keep=2)
FROZEN = bytes(bounds.MIN_SHARED_FILE_BYTES)
ODDS = {"none": 88, "pause": 4, "crash": 1, "error": 2, "denied": 1, "lost_reply": 3, "late": 1}


class Crash(BaseException):
    """The owner's process is gone."""


class Violation(BaseException):
    """Not an `Exception`, so that the code under test cannot take it for a storage error."""


class Simulation:
    def __init__(self, seed: int, owners: int = 4) -> None:
        self.seed, self.random = seed, random.Random(seed)
        self.files: dict[str, bytes] = {}
        self.trace: list[tuple[int, str]] = []
        self.seen: Counter[str] = Counter()
        self._owners = owners
        self._entries: list[Entry] = []
        self._live: dict[int, list[str]] = {}
        self._acknowledged: set[str | None] = set()
        self._in_flight: list[Callable[[], object]] = []
        self._may_run = {owner: threading.Semaphore(0) for owner in range(owners)}
        self._asleep_until = {
            owner: self.random.randrange(1 + 60 * owner) for owner in self._may_run
        }
        self._failure: BaseException | None = None

    def run(self) -> None:
        threads = [threading.Thread(target=self._live_out, args=[n]) for n in range(self._owners)]
        for thread in threads:
            thread.start()
        self._schedule_next()
        for thread in threads:
            thread.join()
        try:
            if self._failure:
                raise self._failure
            self._check_the_end()
        except BaseException as failure:
            raise AssertionError(f"seed {self.seed}: {failure!r}") from failure

    # The owners

    def _live_out(self, owner: int) -> None:
        self._may_run[owner].acquire()
        try:
            for _ in range(2):
                try:
                    self._own(owner)
                except (Crash, Replaced, Refused, StorageError) as ending:
                    self.seen[type(ending).__name__] += 1
                self._asleep_until[owner] = len(self.trace) + self.random.randrange(150)
        except BaseException as failure:
            self._failure = self._failure or failure
        del self._asleep_until[owner]
        self._schedule_next()

    def _own(self, owner: int) -> None:
        info = OwnerInfo(host="simulated", pid=owner, flow="train", lease_s=1e-12)
        claimed = Claimed(owner=info, job={"checkpoint": {"best": {"metric": "loss"}}})
        log = lease.claim(self._store(owner), "run", lambda run: claimed)
        checkpoints.delete_unneeded(log)
        point = log.run.checkpoints[-1] if log.run.checkpoints else None
        step = point.step if point else 0
        for serial in range(self.random.randint(1, 6)):
            step += self.random.choice([0, 1, 1])
            with suppress(StorageError):  # an owner may go on after an error, as an attempt's retry
                self._save(log, step, serial, pinned=point.index if point else None)
            if self.random.random() < 0.3:
                checkpoints.delete_unneeded(log)
        checkpoints.trim(log, SETTINGS)
        checkpoints.delete_unneeded(log)
        log.append(Ended(status=Status.FINISHED))
        self.seen["Ended"] += 1

    def _save(self, log: Log, step: int, serial: int, pinned: int | None) -> None:
        folder = paths.checkpoint_folder(log.term, 1, step, serial)
        new = folder.encode()
        frozen = FROZEN if self.random.random() < 0.8 else new.ljust(len(FROZEN))
        views = {"a": memoryview(frozen + new), "b": memoryview(new)}
        cuts = {"a": [(len(frozen), None), (len(new), None)]}
        terms = sharing.Terms(step, tuple(each.folder for each in log.run.checkpoints[-1:]))
        borrows = sharing.upload(log.store, folder, views, cuts, terms)
        self.seen["borrowed"] += len(borrows)
        files = tuple(transfer.describe(name, view) for name, view in views.items())
        metrics = {"loss": self.random.random()}
        commit = Commit(
            step=step, attempt=1, folder=folder, files=files, metrics=metrics, borrows=borrows
        )
        checkpoints.commit(log, commit, Progress(), SETTINGS, pinned=pinned)
        self._acknowledged.add(folder)

    def _store(self, owner: int | None) -> Store:
        store = Store("/simulated")
        store._backend = _Memory(self, owner)
        return store

    # The scheduler

    def call(self, owner: int, call: Callable[[], T]) -> T:
        fault = self.random.choices(list(ODDS), list(ODDS.values()))[0]
        self.trace.append((owner, fault))
        self.seen[fault] += 1
        if fault == "pause":
            self._asleep_until[owner] = len(self.trace) + self.random.randrange(100)
        self._schedule_next()
        self._may_run[owner].acquire()
        if self._in_flight and self.random.random() < 0.1:
            self._in_flight.pop(0)()
        if fault == "late":  # the call times out, and reaches storage some time after
            self._in_flight.append(call)
        if fault == "lost_reply" or (fault in ("crash", "denied") and self.random.random() < 0.5):
            call()
        match fault:
            case "crash":
                raise Crash
            case "denied":
                raise PermissionError(fault)
            case "error" | "lost_reply" | "late":
                raise ConnectionError(fault)
        return call()

    def _schedule_next(self) -> None:
        if self._asleep_until:
            time = max(len(self.trace), min(self._asleep_until.values()))
            awake = [owner for owner, until in self._asleep_until.items() if until <= time]
            self._may_run[self.random.choice(awake)].release()

    # The promises

    def changed(self, path: str) -> None:
        """Checks the files themselves, and shares no code with `history`."""
        if path.startswith(f"{RUN}/log/"):
            self._logged(path)
        for index, files in self._live.items():
            if missing := [file for file in files if file not in self.files]:
                raise Violation(f"a live file is gone: {missing[0]}, of commit {index}")

    def _logged(self, path: str) -> None:
        index = len(self._entries)
        if path != f"{RUN}/{paths.record(index)}":
            raise Violation(f"two writers: {path} changed, in a log of {index} records")
        entry = Entry.model_validate_json(self.files[path])
        term = index if isinstance(entry.record, Claimed) else self._entries[-1].term
        if entry.term != term:
            raise Violation(f"two writers: term {entry.term} wrote in term {term}")
        if any(entry.nonce == earlier.nonce for earlier in self._entries):
            raise Violation(f"record {index} was written twice")
        self._entries.append(entry)
        match entry.record:
            case Committed(commit=commit, retires=retires):
                own = "a.changes" if commit.borrows else "a", "b", pieces.index_path("a")
                needed = *(f"{commit.folder}/{name}" for name in own), *commit.borrows
                self._live[index] = [f"{RUN}/{path}" for path in needed]
            case Retired(commits=retires):
                pass
            case _:
                return
        self._live = {i: files for i, files in self._live.items() if i not in retires}
        if not self._live:
            raise Violation("the last checkpoint was retired")

    def _check_the_end(self) -> None:
        logged = {e.record.commit.folder for e in self._entries if isinstance(e.record, Committed)}
        assert self._acknowledged <= logged, "a commit was lost"
        storage = self._store(None)
        claimed = Claimed(owner=OwnerInfo(host="simulated", pid=0))
        log = lease.claim(storage, "run", lambda run: claimed)
        checkpoints.delete_unneeded(log)
        assert log.run == reader.replay(log.store), "the summary disagrees with the log"
        assert [commit.index for commit in log.run.checkpoints] == list(self._live)
        left = {path for path in self.files if path.startswith(f"{RUN}/checkpoints/")}
        assert left == {file for files in self._live.values() for file in files}, "files are left"
        for commit in log.run.checkpoints:
            assert checkpoints.problems(log.store, commit, hashes=True) == []
        self.seen["commits"] += len(logged)


class _Memory(Backend):
    workers = 1

    def __init__(self, simulation: Simulation, owner: int | None) -> None:
        self._simulation, self._owner, self._files = simulation, owner, simulation.files

    def bounded(self, call: Callable[[], T], this_try: Try) -> T:
        return call() if self._owner is None else self._simulation.call(self._owner, call)

    def read(self, path: str, offset: int, limit: int) -> bytes | None:
        return self._files[path][offset : offset + limit] if path in self._files else None

    def write(self, path: str, data: bytes, durable: bool = True) -> None:
        self._files[path] = data
        self._simulation.changed(path)

    def create(self, path: str, data: bytes) -> bool:
        if absent := path not in self._files:
            self.write(path, data)
        return absent

    def begin(self, path: str, size_bytes: int) -> Parts:
        raise Violation("the simulation's files are all small")

    def names(self, folder: str, after: str) -> list[str]:
        return [path.partition("/")[0] for path in self.sizes(folder)]

    def sizes(self, folder: str) -> dict[str, int]:
        inside = (path for path in self._files if path.startswith(f"{folder}/"))
        return {path.removeprefix(f"{folder}/"): len(self._files[path]) for path in inside}

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            if self._files.pop(path, None) is not None:
                self._simulation.changed(path)
