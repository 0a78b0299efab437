"""What a tracker plots."""

from relight.schema.events import Event
from relight.schema.metrics import by_name


def scalars(event: Event) -> dict[str, float]:
    """The numbers in a report from rank 0, with `/` between nested names. Else nothing."""
    named = by_name(event.metrics) if event.kind == "report" and not event.rank else {}
    return {name: float(value) for name, value in named.items() if isinstance(value, int | float)}
