"""How an attempt ended, from what its supervisor saw. Pure functions."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from relight.schema.errors import Error
from relight.schema.run import Outcome

StopKind = Literal["cancelled", "preempted", "resized", "failed"]


@dataclass(frozen=True, slots=True)
class Stop:
    """The supervisor has asked the trainers to save and stop."""

    outcome: StopKind
    reason: str
    saves_before: int


def outcome(
    cause: Error | None, stop: Stop | None, finished: bool, warned: Collection[str]
) -> Outcome:
    """`warned` are those of the attempt's nodes that have had a notice."""
    if cause is None:
        return "finished" if finished else stop.outcome if stop else "cancelled"
    if cause.kind == "bug":
        return "failed"
    if stop and stop.outcome == "cancelled":
        return "cancelled"
    # A preemption outranks the errors that it causes, also if its notice came a moment late.
    by_notice = cause.node in warned and cause.kind in ("lost", "exit", "storage")
    return "preempted" if by_notice or (warned and cause.kind == "collective") else "failed"


def stop_note(stop: Stop | None, saved_step: int, reached_step: int) -> str:
    cost = f"stopped at step {saved_step}, with nothing lost"
    if reached_step > saved_step:
        cost = f"no save was stored in time, so steps {saved_step + 1} to {reached_step} are lost"
    return f"{stop.reason}; {cost}" if stop else cost
