"""The owner's side of the gates: it finds a step that no rank has passed yet."""

from collections.abc import Callable, Iterable

from relight.tasks.worker.messages import Command, Hold, Release


class Agreement:
    def __init__(self, workers: int, tell_all: Callable[[Command], None]) -> None:
        self._workers, self._tell_all = workers, tell_all
        self._passed: dict[int, int | None] | None = None
        self._lost: set[int] = set()
        self._stop = False

    @property
    def is_under_way(self) -> bool:
        return self._passed is not None

    def order_save(self, *, stop: bool) -> None:
        self._stop |= stop
        if self._passed is None:
            self._passed = dict.fromkeys(self._lost)
            self._tell_all(Hold())

    def held(self, rank: int, passed: int | None) -> None:
        if self._passed is not None:
            self._passed[rank] = passed
            if len(self._passed) == self._workers:
                self._release(self._passed.values())

    def lose(self, rank: int) -> None:
        self._lost.add(rank)
        if self._passed is not None and rank not in self._passed:
            self.held(rank, None)

    def _release(self, passed: Iterable[int | None]) -> None:
        step = max((step + 1 for step in passed if step is not None), default=0)
        self._passed = None
        self._tell_all(Release(step, self._stop))
