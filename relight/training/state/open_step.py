"""Tells whether a step that the program left before its end has trained.

A `break` at the end of the loop's body leaves a step that is done. A `break` at its start, a `zip`
that has run out of data and the last `advance` each leave one in which nothing has happened.
"""

from collections.abc import Callable, Sequence
from typing import Any

from relight.training.state.parts.part import Part


class OpenStep:
    """The step after the last one that has ended."""

    def __init__(self, parts: Sequence[Part], has_changed: Callable[[], bool | None]) -> None:
        """`has_changed` compares the objects with the last boundary, or returns None if unable."""
        self._has_updated = False
        self._parts, self._has_changed = parts, has_changed
        self._gradients: list[Any] = []
        """For each part, what identifies its gradients at the start of the step."""
        self._sees_updates = sum(part.watch_updates(self._note_update) for part in parts) > 0

    def begin(self) -> None:
        self._has_updated = False
        self._gradients = [part.gradient_version() for part in self._parts]

    def end(self) -> None:
        self._has_updated = False

    def has_updated(self) -> bool:
        return self._has_updated

    def has_trained(self, otherwise: bool) -> bool:
        """Return whether an optimizer has stepped or, with no optimizer, an object has changed.

        Return `otherwise` if neither can be seen.
        """
        known = self._has_updated if self._sees_updates else self._has_changed()
        return otherwise if known is None else known

    def has_run_backward(self) -> bool:
        """Return whether the step has added to the gradients, as in an accumulation."""
        pairs = zip(self._parts, self._gradients, strict=True)
        return any(part.has_gradients_since(version) for part, version in pairs)

    def _note_update(self) -> None:
        self._has_updated = True
