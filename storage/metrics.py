"""Turns the reports in a run's journal into curves, with one value of a metric for each step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from relight.run.metrics import by_name
from relight.run.model import Run
from relight.storage.journal import StoredPoint, read_points
from relight.storage.runlog import reader
from relight.storage.store import Storage, Store, opened

Curve = list[tuple[int, float]]
"""A metric's `(step, value)` pairs, in order of step."""


def read_metrics(
    storage: Storage, run_id: str, *, storage_options: Mapping[str, Any] | None = None
) -> dict[str, Curve]:
    """Return each numeric metric of the run as `[(step, value), …]`.

    The names of nested metrics are joined with `/`.
    """
    storage = opened(storage, storage_options)
    return read_curves(storage, reader.existing(storage, run_id))


def read_curves(storage: Store, run: Run, max_segments: int | None = None) -> dict[str, Curve]:
    """Read the run's curves from its journal and from the metrics of its checkpoints.

    The checkpoints' metrics are in the log, so they survive when a controller dies and loses the
    last seconds of its journal.
    """
    logged = (StoredPoint(kept.attempt, 0, 0, kept.step, kept.metrics) for kept in run.checkpoints)
    reported = read_points(storage.at(run.run_id), max_segments=max_segments)
    return curves(run, chain(logged, reported))


def curves(run: Run, points: Iterable[StoredPoint]) -> dict[str, Curve]:
    """Build each metric's curve from the lowest rank that reported it.

    A step is left out if a later attempt resumed from before that step.
    """
    undone_after, lowest = {}, math.inf
    for attempt in reversed(run.attempts):
        undone_after[attempt.number] = lowest
        lowest = min(lowest, attempt.from_step)
    reported: dict[int, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for point in points:
        if point.step > undone_after.get(point.attempt, math.inf):
            continue
        for name, value in point.metrics.items():
            if type(value) is float:  # the usual case, which skips the slower `by_name`
                reported[point.rank][name][point.step] = value
            else:
                for inner, number in by_name({name: value}).items():
                    if type(number) in (float, int):
                        reported[point.rank][inner][point.step] = number
    chosen: dict[str, dict[int, float]] = {}
    for rank in sorted(reported):
        for name, values in reported[rank].items():
            chosen.setdefault(name, values)
    return {name: sorted(values.items()) for name, values in chosen.items()}
