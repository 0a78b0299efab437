"""What a tracker plots."""

from collections.abc import Iterator, Mapping
from typing import Any

from relight.schema.events import Event


def scalars(event: Event) -> dict[str, float]:
    """The numbers in a report from rank 0, with `/` between nested names. Else nothing."""
    return dict(_numbers(event.metrics, "")) if event.kind == "report" and not event.rank else {}


def _numbers(metrics: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{key}", float(value)
