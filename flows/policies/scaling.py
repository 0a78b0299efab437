"""Decides how many workers to run, when to grow the group, and which nodes to avoid.

These are pure functions, which `runtime/cluster/` calls as it places the workers.
"""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from relight.errors import DeviceFailed, Error, ReplicaCorrupted
from relight.job.sections import Workers
from relight.run.attempt import Attempt
from relight.run.model import Run
from relight.runtime.controller.policies import StartFailure

FIRST_AVOIDANCE_S = 30
MAX_AVOIDANCE_S = 1800
GOOD_SERVICE_S = 600
"""An attempt that trains for this long clears the strikes against its nodes."""
CHANCE_LOSSES = 3
"""This many workers may die while starting before their node is blamed."""

_HARDWARE = re.compile(
    r"\bECC\b|\bXid\b|NVLink error|or a hardware error|fallen off the bus|busy or unavailable"
    r"|no (CUDA|ROCm)-capable device|No (CUDA|HIP) GPUs are available|system not yet initialized"
    r"|CUDA (error: )?unknown error|CUDA driver (initialization failed|version is insufficient)"
    r"|unsupported display driver"
)
"""Matches the errors of a broken GPU or driver. Other CUDA errors are blamed on the program."""


def size_for(workers: Workers, capacity: int) -> int | None:
    """Return the largest size that the job allows and the cluster can hold, or None."""
    size = min(capacity, workers.max)
    size -= size % workers.sizes.step
    return size if size >= workers.min else None


def should_grow(workers: Workers, size: int, capacity: int, unchanged_s: float) -> bool:
    """Return whether a larger group fits, and the cluster's capacity has stopped changing."""
    return unchanged_s >= workers.settle_s and (size_for(workers, capacity) or 0) > size


def avoided_nodes(run: Run, now: datetime) -> frozenset[str]:
    """Return the nodes to avoid now, because failures have been blamed on them.

    A node is avoided from its second strike, for a time that doubles with each further strike.
    """
    strikes: Counter[str] = Counter()
    struck_at: dict[str, datetime] = {}
    for attempt in run.attempts:
        if _trained_s(attempt) >= GOOD_SERVICE_S:
            for node in attempt.nodes:
                del strikes[node]
        for node, count in _suspects(attempt, run).items():
            strikes[node] += count
            struck_at[node] = attempt.ended_at or attempt.started_at
    return frozenset(
        node
        for node, count in strikes.items()
        if count > 1 and (now - struck_at[node]).total_seconds() < _avoidance_s(count)
    )


def cannot_start(failures: Sequence[StartFailure], at: float) -> bool:
    """Return whether to avoid a node where workers fail to start, for a time that doubles."""
    losses = sum(failure.is_loss for failure in failures)
    strikes = len(failures) - min(losses, CHANCE_LOSSES)
    return strikes > 0 and at - failures[-1].at < _avoidance_s(strikes + 1)


def _avoidance_s(strikes: int) -> int:
    return min(FIRST_AVOIDANCE_S << (strikes - 2), MAX_AVOIDANCE_S)


def _trained_s(attempt: Attempt) -> float:
    return (attempt.pace.last_at - attempt.pace.first_at).total_seconds() if attempt.pace else 0


def _suspects(attempt: Attempt, run: Run) -> dict[str, int]:
    """Return the nodes that the attempt's failure is blamed on, with the strikes for each."""
    error = attempt.error
    if attempt.outcome != "failed" or not error or not error.node:
        return {}
    if error.type == ReplicaCorrupted.__name__:  # This is proof, so the node is avoided at once.
        return {error.node: 2}
    if attempt.diverged_at is not None:
        # The gradients carry a NaN to every rank, so any of the nodes may have made it.
        was_replayed = attempt.number >= run.budgets_from and attempt not in run.replayed
        return dict.fromkeys(attempt.nodes if was_replayed else (), 1)
    return {error.node: 1} if _blames_node(error) else {}


def _blames_node(error: Error) -> bool:
    match error.kind:
        case "lost" | "stall":
            return True
        case "exit":
            return error.type != "TrainerExited"  # the user's own `sys.exit`
        case "exception":
            first_line = error.message.strip().partition("\n")[0]
            return error.type == DeviceFailed.__name__ or bool(_HARDWARE.search(first_line))
        case _:
            return False
