"""A run's metrics, drawn in the terminal."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean

import plotext
from rich.text import Text

from relight.cli.terminal import text
from relight.schema.events import Point
from relight.schema.run import Run, score

HEIGHT = 9
LARGEST = 1e100
"""Beyond this the axis overflows."""

Curve = dict[int, float]
"""A metric's value at each step."""


def curves(run: Run, points: Iterable[Point]) -> dict[str, Curve]:
    """Each numeric metric, as the lowest rank reported it. Steps that were undone are left out."""
    undone_after, lowest = {}, math.inf
    for attempt in reversed(run.attempts):
        undone_after[attempt.number] = lowest
        lowest = min(lowest, attempt.from_step)
    reported: dict[str, dict[int, Curve]] = {}
    for point in points:
        if point.step <= undone_after.get(point.attempt, math.inf):
            for name in point.metrics:
                if (value := score(point.metrics, name)) is not None and abs(value) < LARGEST:
                    reported.setdefault(name, {}).setdefault(point.rank, {})[point.step] = value
    return {name: by_rank[min(by_rank)] for name, by_rank in reported.items()}


def plot(name: str, curve: Mapping[int, float], width: int) -> list[Text]:
    steps = sorted(curve)
    stride = math.ceil(len(steps) / (2 * width))  # a character holds two dots across
    groups = [steps[start : start + stride] for start in range(0, len(steps), stride)]
    means = [fmean(curve[step] for step in group) for group in groups]
    ticks = sorted({steps[0] + (steps[-1] - steps[0]) * n // 4 for n in range(5)})

    figure = plotext.figure
    figure.clear()
    figure.plot_size(width, HEIGHT)
    signal = figure.signal([fmean(group) for group in groups], means, marker="braille")
    figure.draw(signal.lines())
    figure.ruler("x").lim(steps[0], max(steps[-1], steps[0] + 1))
    figure.ruler("x").ticks(ticks, [str(step) for step in ticks])
    rows = figure.build().string(colorless=True).splitlines()
    return [text(f"  {name} by step"), *(text(f"  {row.rstrip()}") for row in rows)]
