"""The owner: the process that holds a run, and tells everybody how it is going."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any

from relight.schema import history
from relight.schema.errors import Replaced
from relight.schema.events import Event, EventKind, Line, Point
from relight.schema.job import Job
from relight.schema.run import OwnerInfo, Progress, Pulse, Run
from relight.storage.heartbeat import Lease
from relight.storage.log import Log
from relight.storage.output import Journal
from relight.storage.store import Store
from relight.tasks.callbacks import Callbacks
from relight.tasks.cancel import STORAGE_GRACE_S, UPLOAD_GRACE_S, Cancel, Cancelled
from relight.tasks.inbox import Inbox
from relight.tasks.watcher import Watcher

REMEMBERED_SAVES = 10


class Owner:
    log: Log
    """Set by `hold`, once the run is claimed."""
    callbacks: Callbacks
    storage: Store

    def __init__(self, job: Job, run_id: str, watchers: Sequence[Watcher]) -> None:
        self.job, self.run_id = job, run_id
        self.inbox = Inbox()
        self.cancel = Cancel(self.inbox.put)
        self.save_stalls_s: deque[float] = deque(maxlen=REMEMBERED_SAVES)
        self.predecessor: OwnerInfo | None = None
        """The owner that this one took the run over from, if that never ended it."""
        self.last_stage: Any = None
        self.stacks: Callable[[], str] = lambda: "The run has no trainers at the moment."
        self._watchers = watchers
        self._pulse = Pulse()
        self._total_steps: int | None = None
        self._replaced: Replaced | None = None
        self._held = ExitStack()

    def open(self) -> None:
        """Do all that can be refused without leaving a trace."""
        timeout_s = self.job.failure.storage_timeout_s
        storage = Store(self.job.storage, self.job.storage_options, timeout_s=timeout_s)
        self.storage = storage.until(lambda: self.cancel.older_than(STORAGE_GRACE_S))
        self.callbacks = Callbacks(
            self.job, self.inbox.put, lambda: self.cancel.older_than(UPLOAD_GRACE_S)
        )
        self._held.callback(self.callbacks.close)
        self.storage.probe()

    def hold(self, log: Log) -> None:
        self.log = log
        lease = Lease(
            log,
            pulse=lambda: self._pulse,
            on_cancel=lambda: self.cancel.request("relight cancel"),
            on_replaced=self._on_replaced,
            stacks=lambda: self.stacks(),
        )
        self._held.enter_context(lease)
        self.journal = Journal(log.store, log.term)
        self._held.callback(self.journal.close)

    def close(self) -> None:
        self._held.close()

    @property
    def run(self) -> Run:
        """The log, with what has happened since its last record."""
        return history.with_pulse(self.log.run, self._pulse)

    def check(self) -> None:
        """Raises if there is no point in going on."""
        self.check_not_replaced()
        if self.cancel.is_requested():
            raise Cancelled

    def check_not_replaced(self) -> None:
        if self._replaced:
            raise self._replaced

    def sleep(self, seconds: float, what: str) -> None:
        """Raises as `check` does. The inbox is left alone: its news is for whoever comes next."""
        deadline = time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0:
            self.wait_for(what)
            self.check()
            time.sleep(min(left_s, 0.1))

    def log_callback_error(self) -> None:
        """Where the run has another error, or is cancelled, a callback's does not replace it."""
        self.callbacks.drain()
        if error := self.callbacks.take_error():
            self.tell_watchers(Event("warning", self.run, message=str(error)))

    def tell(self, kind: EventKind, run: Run | None = None, **details: Any) -> None:
        event = Event(kind, run or self.run, **details)
        self.callbacks.add(event)
        self.tell_watchers(event)

    def tell_watchers(self, event: Event) -> None:
        for watcher in self._watchers:
            watcher.event(event)

    def warn(self, message: str) -> None:
        self.tell("warning", message=message)

    def say(self, text: str) -> None:
        for watcher in self._watchers:
            watcher.say(text)

    def wait_for(self, what: str | None) -> None:
        if what != self._pulse.waiting_for:
            self._pulse = self._pulse.model_copy(update={"waiting_for": what})
            for watcher in self._watchers:
                watcher.waiting(what)

    def show(self, attempt: int, progress: Progress) -> None:
        self._pulse = self._pulse.model_copy(update={"attempt": attempt, "progress": progress})

    def expect(self, total_steps: int | None) -> None:
        if total_steps is not None and total_steps != self._total_steps:
            self._total_steps = total_steps
            for watcher in self._watchers:
                watcher.expecting(total_steps)

    def pass_on(self, lines: Sequence[Line], points: Sequence[Point]) -> None:
        self.journal.add_lines(lines)
        self.journal.add_points(points)
        for watcher in self._watchers if lines else ():
            watcher.lines(lines)
        run = self.run if points else None
        for point in points:
            at = datetime.fromtimestamp(point.at, UTC)
            self.tell("report", run, step=point.step, rank=point.rank, metrics=point.metrics, at=at)

    def _on_replaced(self, error: Replaced) -> None:
        self._replaced = error
        self.inbox.put()
