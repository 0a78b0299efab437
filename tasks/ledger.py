"""Writes commits on a thread of its own, so that slow storage never holds up the supervisor."""

import queue
import threading
from collections.abc import Callable, Iterator

from relight.schema.job import Checkpoints
from relight.schema.run import Commit, Progress, Run
from relight.storage import checkpoints
from relight.storage.log import Log


class Ledger:
    def __init__(
        self, log: Log, settings: Checkpoints, pinned: int | None, wake: Callable[[], None]
    ) -> None:
        self.pending = 0
        self._log, self._settings, self._pinned, self._wake = log, settings, pinned, wake
        self._todo: queue.SimpleQueue[tuple[Commit, Progress] | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[Run | Exception] = queue.SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()

    def add(self, commit: Commit, progress: Progress) -> None:
        self.pending += 1
        self._todo.put((commit, progress))

    def written(self) -> Iterator[Run]:
        """The run after each commit that has been stored. Raises what storage raised."""
        while not self._done.empty():
            self.pending -= 1
            if isinstance(result := self._done.get(), Exception):
                raise result
            yield result

    def close(self) -> None:
        self._todo.put(None)

    def _write(self) -> None:
        while work := self._todo.get():
            try:
                self._done.put(
                    checkpoints.commit(self._log, *work, self._settings, pinned=self._pinned)
                )
            except Exception as error:
                self._done.put(error)
                return
            finally:
                self._wake()
