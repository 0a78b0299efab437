"""Times, sizes, metrics and trainers' lines, as a person reads them."""

from collections.abc import Mapping
from datetime import datetime
from itertools import islice

from relight.schema.events import Line
from relight.schema.run import now

COLOURS = {
    "RUNNING": "cyan",
    "FINISHED": "green",
    "ERRORED": "red",
    "CRASHED": "red",
    "ABORTED": "yellow",
    "running": "cyan",
    "finished": "green",
    "failed": "red",
    "lost": "red",
    "preempted": "yellow",
    "cancelled": "yellow",
}
"""For each status of a run and each outcome of an attempt."""


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"


def ago(then: datetime) -> str:
    return f"{duration((now() - then).total_seconds())} ago"


def moment(when: datetime | None) -> str:
    return f"{when.astimezone():%Y-%m-%d %H:%M:%S}" if when else "-"


def share(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.0%}"


def metrics(values: Mapping[str, object], at_most: int = 6) -> str:
    shown = [
        f"{name:.40} {value:.4g}" if isinstance(value, float) else f"{name:.40} {value!s:.40}"
        for name, value in islice(values.items(), at_most)
    ]
    more = [f"and {len(values) - at_most} more"] if len(values) > at_most else []
    return ", ".join(shown + more).replace("\n", " ")


def headline(words: object, at_most: int = 240) -> str:
    """The first line of a message, cut short."""
    first, _, rest = str(words).strip().partition("\n")
    return first if len(first) <= at_most and not rest else f"{first[:at_most]} ..."


def printed(line: Line) -> str:
    """A trainer's line as a terminal would have left it: progress bars overwrite themselves."""
    prefix = f"[rank {line.rank}] " if line.rank >= 0 else ""
    rows = line.text.rstrip("\r\n").split("\n")
    return "\n".join(prefix + row.rstrip("\r").rpartition("\r")[2] for row in rows)
