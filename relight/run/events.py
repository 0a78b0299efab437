"""What happens in a run: the events that callbacks get, printed lines and reported metrics."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from relight.errors import Error
from relight.gate import conceal, conceal_within
from relight.run.data import Metrics
from relight.run.model import Run, now

EventKind = Literal[
    "run_started",
    "attempt_started",
    "report",
    "checkpoint",
    "warning",
    "attempt_ended",
    "model_promoted",
    "run_ended",
]


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened in a run. Each of the job's callbacks is called with it."""

    kind: EventKind
    run: Run = field(repr=False)
    """The run as it stood just after the event."""
    step: int | None = None
    """The step of a report or a checkpoint, or the one that an attempt starts from."""
    rank: int | None = None
    metrics: Metrics = field(default_factory=dict)
    error: Error | None = None
    message: str | None = None
    at: datetime = field(default_factory=now)

    @property
    def run_id(self) -> str:
        return self.run.run_id

    @property
    def attempt(self) -> int:
        """The number of the newest attempt; 0 before the first."""
        return len(self.run.attempts)


@dataclass(frozen=True, slots=True)
class Line:
    """A line that a trainer printed."""

    attempt: int
    rank: int
    at: float
    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", conceal(self.text))

    @property
    def prefix(self) -> str:
        """The label shown before the line. relight's own lines and an evaluation's have none."""
        return f"[rank {self.rank}] " if self.rank >= 0 else ""


@dataclass(frozen=True, slots=True)
class Point:
    """The metrics from one call of `report`."""

    attempt: int
    rank: int
    at: float
    step: int
    metrics: Metrics

    def __post_init__(self) -> None:
        object.__setattr__(self, "metrics", conceal_within(self.metrics))
