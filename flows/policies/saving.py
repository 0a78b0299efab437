"""How often to save when the job does not say. Pure functions of the run's history."""

import math
from collections.abc import Collection, Sequence
from itertools import zip_longest

from relight.run.attempt import RestoredFrom
from relight.run.model import Run

MIN_INTERVAL_S = 1
MAX_INTERVAL_S = 600
MAX_SHARE = 0.02
"""The share of the time that saving may take in a run that has never failed."""
PRIOR_S = 60
"""A new run is taken to fail this often, so it saves early, and less as it proves steady."""
SAMPLES = 3
"""A save's cost is the least of this many, since a cold or disturbed one only ever takes longer."""
MEASURING_S = 3
MEASURING_SHARE = 0.2
"""Until there are enough samples, saves are as close together as these two allow."""
BACKUP_SHARE = 0.01
BACKUP_MEASURING_SHARE = 0.05
"""These replace `MAX_SHARE` and `MEASURING_SHARE` for snapshots that only back up a peer."""


def interval_s(
    run: Run, elapsed_s: float, costs_s: Sequence[float], has_rescues: bool = False
) -> float:
    """The time between two checkpoints, given how much training each of them so far has cost.

    The run's last attempt has lasted for `elapsed_s`. With rescues, a checkpoint serves only the
    failures that those cannot, and its cost need not be known soon.
    """
    failures = _failures(run, but_for={"peer", "memory"})
    measuring_share = None if has_rescues else MEASURING_SHARE
    return _interval_s(run, elapsed_s, costs_s, failures, MAX_SHARE, measuring_share)


def snapshot_interval_s(
    run: Run, elapsed_s: float, costs_s: Sequence[float], has_peers: bool
) -> float:
    """The same for snapshots in memory.

    They are taken even where every rank `has_peers` that can stand in for it, because no peer can
    serve a step that rank 0 did not finish. They are rarer there, until peers have fallen short.
    """
    failures = _failures(run, but_for={"peer"})
    if has_peers and not failures:
        return _interval_s(run, elapsed_s, costs_s, 0, BACKUP_SHARE, BACKUP_MEASURING_SHARE)
    if not costs_s:
        return MIN_INTERVAL_S
    return _interval_s(run, elapsed_s, costs_s, failures, MAX_SHARE, MEASURING_SHARE)


def carried_over_s(run: Run) -> float:
    """How long earlier attempts trained past the newest checkpoint.

    It counts toward the next save, or attempts that are each shorter than the interval would
    never save.
    """
    if run.attempts and run.attempts[-1].restored_from in ("peer", "memory"):
        return 0  # that has just been saved
    saved_in = run.checkpoints[-1].attempt if run.checkpoints else 0
    total_s = 0.0
    for attempt in run.attempts:
        if (pace := attempt.pace) and attempt.outcome and attempt.number >= saved_in:
            step_s = pace.step_s or (pace.last_at - attempt.started_at).total_seconds()
            total_s += max(pace.last_step - run.saved_step, 0) * max(step_s, 0)
    return total_s


def _interval_s(
    run: Run,
    elapsed_s: float,
    costs_s: Sequence[float],
    failures: int,
    max_share: float,
    measuring_share: float | None,
) -> float:
    """By Young and Daly, the least time is lost at sqrt(2 * cost * mean time between failures)."""
    if not costs_s:
        return MEASURING_S
    cost_s = max(min(list(costs_s)[-SAMPLES:]), 0)
    best_s = math.sqrt(2 * cost_s * (PRIOR_S + _age_s(run) + elapsed_s) / (failures + 1))
    if not failures:  # the time between them is a guess, which is not worth much saving
        best_s = max(best_s, cost_s / max_share)
    if measuring_share and len(costs_s) < SAMPLES:
        best_s = min(best_s, max(MEASURING_S, cost_s / measuring_share))
    return min(max(best_s, MIN_INTERVAL_S), MAX_INTERVAL_S)


def _failures(run: Run, but_for: Collection[RestoredFrom]) -> int:
    """Less those after which the run went on from one of these sources."""
    return sum(
        attempt.outcome in ("failed", "lost") and not (after and after.restored_from in but_for)
        for attempt, after in zip_longest(run.attempts, run.attempts[1:])
    )


def _age_s(run: Run) -> float:
    # Attempts may have been timed by different machines' clocks.
    spans_s = ((a.ended_at - a.started_at).total_seconds() for a in run.attempts if a.ended_at)
    return sum(max(span_s, 0) for span_s in spans_s)
