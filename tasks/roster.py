"""How each rank of an attempt stands. Plain bookkeeping, with no I/O."""

from collections.abc import Iterable, Iterator

from relight.schema.events import Point
from relight.schema.run import Metrics, Pace, Progress
from relight.tasks import causes
from relight.tasks.worker import messages as m

MAX_LATEST_METRICS = 200
MAX_LATEST_CHARS = 200


class Roster:
    def __init__(self, workers: int) -> None:
        self.statuses: dict[int, m.Status] = {}
        self.called = False
        self.gated: set[int] = set()
        """The ranks that call `should_save`."""
        self.returned: set[int] = set()
        self.failed: set[int] = set()
        self.lost: set[int] = set()
        self.stopped: set[int] = set()
        self.idle: set[int] = set()
        self.outputs_stored: set[int] = set()
        self._workers = workers
        self._stopping: set[int] = set()
        self._parked: set[int] = set()
        self._metrics: Metrics = {}
        self._reporters: dict[str, int] = {}

    def update(self, rank: int, status: m.Status) -> None:
        self.statuses[rank] = status
        self.called |= status.called
        if status.gated:
            self.gated.add(rank)

    def note(self, rank: int, news: m.Returned | m.Stopping | m.Stopped | m.Abandoned) -> None:
        match news:
            case m.Returned():
                self.returned.add(rank)
                self._stopping.add(rank)
                self._parked.add(rank)
            case m.Stopping(parked):
                (self._parked if parked else self._stopping).add(rank)
            case m.Stopped():
                self.stopped.add(rank)
            case m.Abandoned():
                self.idle.add(rank)

    def lose(self, rank: int) -> None:
        for ranks in (self.lost, self.stopped, self.idle):
            ranks.add(rank)

    def note_metrics(self, rank: int, points: Iterable[Point]) -> None:
        """Keep each small metric's latest value, from the lowest rank that reports it."""
        for point in points:
            for key, value in point.metrics.items():
                small = isinstance(value, int | float) or len(str(value)) <= MAX_LATEST_CHARS
                has_room = key in self._metrics or len(self._metrics) < MAX_LATEST_METRICS
                if small and has_room and rank <= self._reporters.get(key, rank):
                    self._metrics[key], self._reporters[key] = value, rank

    def all_ended(self) -> bool:
        groups = self.returned, self.failed, self.lost
        return sum(map(len, groups)) >= self._workers == len(set[int]().union(*groups))

    def has_stopped(self, has_stop_save: bool) -> bool:
        """Whether every rank has reached the stop's step, and saved if it is going to."""
        return len(self._parked) == self._workers or (
            has_stop_save and self._stopping >= self.gated
        )

    def quiet_s(self) -> float:
        """For how long no running rank has made a relight call."""
        running = (rank for rank in range(self._workers) if rank not in self.returned)
        return min((self.statuses.get(rank, m.Status()).quiet_s for rank in running), default=0)

    def paces(self) -> Iterator[Pace]:
        return (status.pace for _, status in sorted(self.statuses.items()) if status.pace)

    def progress(self) -> Progress:
        pace = next(self.paces(), None)
        own = {r: s.own_step_s for r, s in self.statuses.items() if s.own_step_s is not None}
        return Progress(
            pace=pace,
            metrics=dict(self._metrics),
            slow_rank=causes.slow_rank(own, pace.step_s) if pace else None,
            entry_name=self.statuses.get(0, m.Status()).entry_name,
        )
