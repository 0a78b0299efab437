"""News on its way from a slot to the supervisor."""

import threading
import time

from relight.schema.events import Line, Point
from relight.tasks.worker.messages import News, Output

HEARTBEAT_S = 1.0
GATHER_S = 0.5
"""Output and reports wait this long for company, so the owner's load is not tied to the step."""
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
        with self._lock:
            self._news.append(news)
            self._urgent.set()

    def hurry(self) -> None:
        self._urgent.set()

    def add(self, item: Line | Point) -> None:
        """Never waits: if the owner cannot keep up, the item is dropped and that is said."""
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
        """Wait until there is news, or until it is time for a sign of life."""
        self.taken_at = time.monotonic()
        if not self._urgent.wait(GATHER_S) and not self._news:
            self._urgent.wait(HEARTBEAT_S - GATHER_S)
        with self._lock:
            news, self._news, self._items = self._news, [], 0
            self._urgent.clear()
        return news
