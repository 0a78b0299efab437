"""Tells whether a step that the program left before its end has trained.

A `break` at the end of the loop's body leaves a step that is done. A `break` at its start, a `zip`
that has run out of data and the last `advance` each leave one in which nothing has happened.
"""

import dis
import inspect
from collections.abc import Callable, Sequence

from relight.training.state.parts.part import Part


class OpenStep:
    """The step after the last one that has ended."""

    def __init__(self, parts: Sequence[Part], has_changed: Callable[[], bool | None]) -> None:
        """`has_changed` compares the objects with the last boundary. It gives None if it cannot."""
        self.has_begun = self._has_updated = False
        self._has_changed = has_changed
        self._was_done_when_left: bool | None = None
        self._sees_updates = sum(part.watch_updates(self._note_update) for part in parts) > 0

    def begin(self) -> None:
        self.has_begun, self._has_updated, self._was_done_when_left = True, False, None

    def end(self) -> None:
        self.has_begun = self._has_updated = False

    def leave(self, by_break: bool) -> None:
        """Decide now, so that the code after the loop is not taken for a part of the step."""
        has_trained = self._has_trained()
        self._was_done_when_left = True if has_trained is None and by_break else has_trained

    def is_done(self, guess: bool) -> bool:
        """Whether the step counts. `guess` is the answer where `State` cannot tell."""
        known = self._was_done_when_left, self._has_trained()
        return next((answer for answer in known if answer is not None), guess)

    def _has_trained(self) -> bool | None:
        """Whether an optimizer has stepped. Without an optimizer, whether an object has changed."""
        return self._has_updated if self._sees_updates else self._has_changed()

    def _note_update(self) -> None:
        self._has_updated = True


def is_left_by_break() -> bool:
    """Whether the loop's iterator is being popped, as `break` and `return` do, and not unwound."""
    frame = inspect.currentframe()
    while frame and (
        frame.f_globals.get("__package__") == __package__
        or frame.f_code.co_flags & inspect.CO_GENERATOR  # as in tqdm
    ):
        frame = frame.f_back
    if frame is None:
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
