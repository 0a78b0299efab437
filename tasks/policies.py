"""The decisions that the flow hands to the tasks. Each is a pure function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

from relight.schema.job import Workers
from relight.schema.run import Run


@dataclass(frozen=True, slots=True)
class Retry:
    delay_s: float
    reason: str


@dataclass(frozen=True, slots=True)
class GiveUp:
    reason: str


@dataclass(frozen=True, slots=True)
class StartFailure:
    """A worker did not come up on a node."""

    at: float
    """On the monotonic clock."""
    why: str
    is_loss: bool
    """It died, which may be chance. Otherwise it said what keeps it from starting."""


@dataclass(frozen=True, slots=True)
class Policies:
    size_for: Callable[[Workers, int], int | None]
    should_grow: Callable[[Workers, int, int, float], bool]
    avoided_nodes: Callable[[Run, datetime], frozenset[str]]
    cannot_start: Callable[[Sequence[StartFailure], float], bool]
    save_interval_s: Callable[[Run, datetime, Sequence[float]], float]
    carried_over_s: Callable[[Run], float]
