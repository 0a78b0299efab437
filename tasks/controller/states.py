"""The states of an attempt, each with the data that counts in it.

Starting ─▶ Running ─┬─▶ Stopping ─┬─────────────────────────┬─▶ Draining ─▶ Ended
                     ├─────────────┴─▶ Failing ─▶ Rescuing ──┤
                     └── every rank returned ────────────────┘

If the run ends while saves are pending, Starting or Ended is followed by Storing.
"""

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from relight.schema import bounds
from relight.schema.errors import Error
from relight.schema.records import AttemptEnded
from relight.tasks.controller.rescue_plan import Choice
from relight.tasks.protocol.messages import Frozen, Listening

StopKind = Literal["cancelled", "preempted", "resized", "failed"]


@dataclass(frozen=True, slots=True)
class Stop:
    """Why the trainers were asked to save and stop."""

    outcome: StopKind
    reason: str


@dataclass(frozen=True, slots=True)
class Starting:
    """The attempt gets what its trainers need. It is not in the run's log yet."""

    waits_for: Literal["cluster", "workers", "rendezvous", "datasets"] = "cluster"
    deadline: float = math.inf
    rendezvous: Listening | None = None
    cluster_losses: int = 0


@dataclass(frozen=True, slots=True)
class Running:
    """The trainers train, and save when that is due."""


@dataclass(frozen=True, slots=True)
class Stopping:
    """The trainers are to save at an agreed step, and are killed at the deadline if they do not."""

    stop: Stop
    deadline: float
    saves_before: int


@dataclass(frozen=True, slots=True)
class Failing:
    """The other ranks have until the deadline to show what caused the first error."""

    stop: Stop | None
    errors: tuple[Error, ...]
    """The likeliest cause comes first."""
    since: float
    deadline: float


@dataclass(frozen=True, slots=True)
class Rescuing:
    """The survivors are frozen. Then one of them, or else a snapshot in memory, is saved."""

    stop: Stop | None
    errors: tuple[Error, ...]
    deadline: float
    answers: dict[int, Frozen] = field(default_factory=dict)
    choice: Choice | None = None
    """None while the workers' answers are awaited."""


class Drain(Enum):
    """What an attempt waits for once its trainers are killed, in order."""

    TRAINERS = "the trainers to end", bounds.TRAINERS_END_S, bounds.BRIEF_WAIT_S
    # Storage bounds each of its calls, and a large upload may rightly take long.
    UPLOADS = "the last save to be stored", math.inf, 0
    COMMITS = "the last save to be committed", bounds.LAST_COMMIT_S, bounds.LAST_COMMIT_S
    ABANDONS = "uploads to be given up", bounds.ABANDON_S, bounds.BRIEF_WAIT_S
    OUTPUTS = "the trainers' files to be stored", math.inf, bounds.BRIEF_WAIT_S
    CLEAN_UP = "storage to be cleaned up", math.inf, math.inf

    def __init__(self, what: str, timeout_s: float, after_cancel_s: float) -> None:
        self.what, self.timeout_s = what, timeout_s
        self.after_cancel_s = after_cancel_s
        """How long the wait lasts even when a cancel's grace period is over."""


@dataclass(frozen=True, slots=True)
class Draining:
    """The trainers are killed, and each save is committed, given up or left to the next attempt."""

    stop: Stop | None
    errors: tuple[Error, ...]
    waits_for: Drain
    since: float
    awaited: set[int] = field(default_factory=set)
    """The ranks whose workers have yet to answer."""
    rescued: Choice | str | None = None
    """Who saved which step, or why nobody did. None if no rescue was tried."""
    unstored: tuple[str, ...] = ()
    """What is known of trainers' files that are not stored."""


@dataclass(frozen=True, slots=True)
class Ended:
    record: AttemptEnded


@dataclass(frozen=True, slots=True)
class Storing:
    """No attempt follows, so the run waits for the saves that were left to one."""


State = Starting | Running | Stopping | Failing | Rescuing | Draining | Ended | Storing
