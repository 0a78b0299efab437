"""Where an attempt's ranks wait for each other: to agree on a step, and to exchange a value.

`State` compares the ranks through `Gather` and not through torch's process group: a job may have
none, and a collective that only some ranks join hangs with no word of why. The ranks also meet
there before a pass over a split dataset, since Ray Data's own barrier hangs in the same way.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping

from relight import bounds
from relight.errors import ControllerError
from relight.runtime.protocol.messages import Action, Command, Gathering, Hold, Release, Status
from relight.wording import ranks_named


class StepBarrier:
    """Finds a step that no rank has passed: each worker holds its trainer, and says where it is."""

    def __init__(self, workers: int, send_all: Callable[[Command], None]) -> None:
        self._workers, self._send_all = workers, send_all
        self._passed: dict[int, int | None] | None = None
        self._lost: set[int] = set()
        self._action = Action.TRAIN

    @property
    def is_under_way(self) -> bool:
        return self._passed is not None

    def order(self, action: Action) -> None:
        """Have all ranks take the action at one step. It joins an order that is under way."""
        self._action = max(self._action, action)
        if self._passed is None:
            self._passed = dict.fromkeys(self._lost)
            self._send_all(Hold())

    def held(self, rank: int, passed: int | None) -> None:
        """Note the last step that a held rank has passed. Release all ranks once each has told."""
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
        self._send_all(Release(step, self._action))
        self._passed, self._action = None, Action.TRAIN


class Gather:
    """Collects one value from every rank."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._waiting: dict[int, Gathering] = {}
        self._since = math.inf

    @property
    def missing(self) -> set[int]:
        """The ranks that the others wait for."""
        return set(range(self._workers)) - self._waiting.keys() if self._waiting else set()

    def join(self, rank: int, part: Gathering, now: float) -> tuple[bytes, ...] | None:
        """Add a rank's value, and return every rank's value once the last has come."""
        self._waiting[rank], self._since = part, min(self._since, now)
        if len(self._waiting) < self._workers or len(self._callers) < self._workers:
            return None
        parts, self._waiting, self._since = self._waiting, {}, math.inf
        # Equal values become one object, which pickle sends once.
        distinct = {each.value: each.value for each in parts.values()}
        return tuple(distinct[parts[rank].value] for rank in range(self._workers))

    def is_overdue(self, now: float) -> bool:
        """Return whether to look at the missing ranks' stacks now. If so, restart the timer."""
        if is_overdue := now - self._since > bounds.GATHER_S:
            self._since = now
        return is_overdue

    def check(self, statuses: Mapping[int, Status], returned: Collection[int]) -> None:
        """Raise `ControllerError` if a rank has gone past the call at which others wait."""
        if self._waiting:
            step = self._first.step
            ahead = {rank for rank, status in statuses.items() if status.begun_step > step}
            if past := ahead | set(returned) | (self._waiting.keys() - self._callers):
                raise self.skipped_by(past)

    def skipped_by(self, ranks: Iterable[int]) -> ControllerError:
        """Build the error that says that these ranks skipped the call at which the others wait."""
        callers, others = ranks_named(self._callers), ranks_named(ranks)
        if name := self._first.dataset:
            return ControllerError(
                f"{callers} began to read dataset {name!r}, and {others} did not. Every rank must "
                "make each pass over a dataset that is split. If only some read it, give it "
                f"`split: false` (--set datasets.{name}.split=false)."
            )
        return ControllerError(
            f"{callers} called state.save at step {self._first.step}, and {others} did not. "
            "Every rank must call save: take it out of `if rank == 0`, and give every rank the "
            "same number of steps, since State also saves where a loop is left."
        )

    @property
    def _first(self) -> Gathering:
        """The earliest call that a rank waits at. A step's save comes after its reads."""
        return min(self._waiting.values(), key=lambda part: (part.step, not part.dataset))

    @property
    def _callers(self) -> list[int]:
        call = self._first.step, self._first.dataset
        return [rank for rank, part in self._waiting.items() if (part.step, part.dataset) == call]
