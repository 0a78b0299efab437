"""The one queue on which the owner's main thread sleeps."""

import queue
from contextlib import suppress
from typing import Any

MAX_BACKLOG = 200


class Inbox:
    def __init__(self) -> None:
        # A SimpleQueue, because signal handlers put to it.
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def put(self, item: object = None) -> None:
        """With no item, only wake the main thread."""
        self._queue.put(item)

    def get(self, timeout_s: float) -> Any:
        with suppress(queue.Empty):
            return self._queue.get(timeout=max(timeout_s, 0))

    @property
    def is_full(self) -> bool:
        return self._queue.qsize() > MAX_BACKLOG
