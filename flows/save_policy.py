"""How often to save when the job does not say. A pure function of the run's history."""

import math
from datetime import datetime

from relight.schema.run import Run

UNMEASURED_S = 3
MIN_INTERVAL_S = 1
MAX_INTERVAL_S = 600
MAX_SHARE = 0.02
"""The share of the time that saving may take."""
PRIOR_S = 60
"""A new run is taken to fail this often, so it saves early, and less as it proves steady."""


def interval_s(run: Run, now: datetime, cost_s: float | None) -> float:
    """The time between two saves, each of which holds training up for `cost_s`.

    Young and Daly's rule: the time lost to saving and to repeated steps is least at
    sqrt(2 * cost * mean time between failures).
    """
    if cost_s is None:
        return UNMEASURED_S
    best_s = math.sqrt(2 * max(cost_s, 0) * _between_failures_s(run, now))
    return max(min(best_s, MAX_INTERVAL_S), MIN_INTERVAL_S, cost_s / MAX_SHARE)


def _between_failures_s(run: Run, now: datetime) -> float:
    # Attempts may have been timed by different machines' clocks.
    spans_s = (((a.ended_at or now) - a.started_at).total_seconds() for a in run.attempts)
    failures = sum(attempt.outcome in ("failed", "lost") for attempt in run.attempts)
    return (PRIOR_S + sum(max(span_s, 0) for span_s in spans_s)) / (failures + 1)
