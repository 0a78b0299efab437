"""Whoever started the run and looks on, such as the terminal."""

from collections.abc import Sequence
from contextvars import ContextVar

from relight.schema.events import Event, Line


class Watcher:
    def event(self, event: Event) -> None:
        pass

    def lines(self, lines: Sequence[Line]) -> None:
        pass

    def waiting(self, what: str | None) -> None:
        pass

    def expecting(self, total_steps: int) -> None:
        pass

    def say(self, text: str) -> None:
        """A decision of relight's, such as to retry."""


current: ContextVar[Sequence[Watcher]] = ContextVar("watchers", default=())
"""A flow's parameters are stored by Prefect, so watchers reach the flow this way."""
