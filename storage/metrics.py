"""Reads a run's reports as curves, in which each step stands once."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from relight.schema.data import Metrics
from relight.schema.run import Run
from relight.storage.journal import read_point_rows
from relight.storage.runlog import reader
from relight.storage.store import Storage, Store, opened

Curve = list[tuple[int, float]]
"""A metric's values, each after its step, in order."""


def read_metrics(
    storage: Storage, run_id: str, *, storage_options: Mapping[str, Any] | None = None
) -> dict[str, Curve]:
    """Each numeric metric of the run as `[(step, value), …]`. Nested names are joined with `/`."""
    storage = opened(storage, storage_options)
    return read_curves(storage, reader.existing(storage, run_id))


def read_curves(storage: Store, run: Run, max_segments: int | None = None) -> dict[str, Curve]:
    segments = read_point_rows(storage.at(run.run_id), max_segments=max_segments)
    return curves(run, (row for rows in segments for row in rows))


def curves(run: Run, points: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    """Build each metric's curve from the lowest rank that reported it, less any undone steps."""
    undone_after, lowest = {}, math.inf
    for attempt in reversed(run.attempts):
        undone_after[attempt.number] = lowest
        lowest = min(lowest, attempt.from_step)
    reported: dict[tuple[str, int], dict[int, float]] = defaultdict(dict)
    for point in points:
        if (step := point["step"]) <= undone_after.get(point["attempt"], math.inf):
            for name, value in numbers(point["metrics"]):
                reported[name, point["rank"]][step] = value
    ranks: dict[str, int] = {}
    for name, rank in reported:
        ranks[name] = min(rank, ranks.get(name, rank))
    return {name: sorted(reported.pop((name, rank)).items()) for name, rank in ranks.items()}


def numbers(metrics: Metrics, prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in metrics.items():
        if type(value) in (float, int):
            yield prefix + key, value
        elif type(value) is dict:
            yield from numbers(value, f"{prefix}{key}/")
