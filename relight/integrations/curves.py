"""Selects the metrics that the TensorBoard, MLflow and W&B callbacks plot."""

from relight.run.events import Event
from relight.run.metrics import by_name


def scalars(event: Event) -> dict[str, float]:
    """Return the numbers in a report from rank 0, or an empty dict for any other event.

    The names of nested metrics are joined with `/`.
    """
    named = by_name(event.metrics) if event.kind == "report" and not event.rank else {}
    return {name: float(value) for name, value in named.items() if isinstance(value, int | float)}
