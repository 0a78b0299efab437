"""Names, reads and merges nested metrics. `{"val": {"loss": 1}}` holds the metric `val/loss`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Trainers import this module, and would otherwise wait for pydantic.
    from relight.run.data import Metrics


def by_name(metrics: Metrics, prefix: str = "") -> Metrics:
    """Flatten nested metrics, so that each value stands under its full name."""
    flat: Metrics = {}
    for key, value in metrics.items():
        if isinstance(value, dict) and value:
            flat |= by_name(value, f"{prefix}{key}/")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def score(metrics: Metrics, name: str) -> float | None:
    """Return the metric's value, if it is a finite number."""
    value = metrics[name] if name in metrics else by_name(metrics).get(name)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if isinstance(value, int) or math.isfinite(value) else None


def merged(earlier: Metrics, later: Metrics) -> Metrics:
    """Combine two sets of metrics, so that a later `val/acc` does not replace `val/loss`."""
    result = earlier | later
    for key in earlier.keys() & later.keys():
        if isinstance(earlier[key], dict) and isinstance(later[key], dict):
            result[key] = merged(earlier[key], later[key])
    return result
