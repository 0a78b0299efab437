"""The owner's side of the gates: it finds a step that no rank has passed yet."""

from collections.abc import Callable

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
            self._passed = {}
            self._tell_all(Hold())

    def held(self, rank: int, passed: int | None) -> None:
        if self._passed is not None:
            self._passed[rank] = passed
            self._release_if_all_held()

    def lose(self, rank: int) -> None:
        self._lost.add(rank)
        self._release_if_all_held()

    def _release_if_all_held(self) -> None:
        if self._passed is not None and len(self._passed) + len(self._lost) >= self._workers:
            steps = (passed + 1 for passed in self._passed.values() if passed is not None)
            release, self._passed = Release(max(steps, default=0), self._stop), None
            self._tell_all(release)
