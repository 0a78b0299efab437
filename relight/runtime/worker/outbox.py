"""Collects a worker's news until the controller's long poll takes it.

Most news ends the poll at once. Lines of output and metrics wait for up to `bounds.BATCH_S`, so
that the controller's load does not grow with the rate of steps.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from relight import bounds
from relight.errors import Error, RelightError
from relight.run.events import Line, Point
from relight.runtime.protocol.messages import Failed, News, Output
from relight.storage.threads import spawn

BATCH_ITEMS = 2_000
MAX_ITEMS = 100_000


class Outbox:
    def __init__(self) -> None:
        self.taken_at = time.monotonic()
        self._news: list[News] = []
        self._items = self._dropped = 0
        self._lock = threading.Lock()
        self._urgent = threading.Event()

    def put(self, news: News) -> None:
        """Add news that the controller should get at once."""
        with self._lock:
            self._news.append(news)
            self._urgent.set()

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Turn an exception in the worker's own work into `Failed` news."""
        try:
            yield
        except (RelightError, OSError) as error:
            message = f"on {socket.gethostname()}: {error}"
            self.put(Failed(Error(type(error).__name__, message, "start")))
        except Exception as exception:
            self.put(Failed(Error.of(exception, "bug")))

    def in_background(self, work: Callable[..., object], *arguments: object) -> Future[None]:
        """Do the worker's work on another thread, and report it if that fails."""

        def run() -> None:
            with self.reporting_errors():
                work(*arguments)

        return spawn(run)

    def hurry(self) -> None:
        """End the poll now, so that the controller gets the trainer's present status."""
        self._urgent.set()

    def add(self, item: Line | Point) -> None:
        """Add a line or a report without blocking. If too many are queued, drop and count it."""
        with self._lock:
            if self._items >= MAX_ITEMS:
                self._dropped += 1
                return
            if not (self._news and isinstance(output := self._news[-1], Output)):
                self._news.append(output := Output([], []))
            if self._dropped:
                note = f"[relight: {self._dropped} lines and reports came too fast to be kept]"
                output.lines.append(Line(item.attempt, item.rank, item.at, note))
                self._dropped = 0
            if isinstance(item, Line):
                output.lines.append(item)
            else:
                output.points.append(item)
            self._items += 1
            if self._items == BATCH_ITEMS:
                self._urgent.set()

    def take(self) -> list[News]:
        """Wait for news and return it. The list is empty if only a sign of life is due."""
        self.taken_at = time.monotonic()
        if not self._urgent.wait(bounds.BATCH_S) and not self._news:
            self._urgent.wait(bounds.WORKER_HEARTBEAT_S - bounds.BATCH_S)
        with self._lock:
            news, self._news, self._items = self._news, [], 0
            self._urgent.clear()
        return news
