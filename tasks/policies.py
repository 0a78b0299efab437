"""The decisions that the flow hands to the tasks. Each is a pure function."""

from collections.abc import Callable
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
class Policies:
    size_for: Callable[[Workers, int], int | None]
    should_grow: Callable[[Workers, int, int, float], bool]
    avoided_nodes: Callable[[Run, datetime], frozenset[str]]
    save_interval_s: Callable[[Run, datetime, float | None], float]
