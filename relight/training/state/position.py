"""The place in the program at which a checkpoint was taken."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Position:
    """Where in the program a checkpoint was taken."""

    loop_start: int = 0
    """How many steps were done before its loop began."""
    loop_end: int = 0
    saves_after_loop: int = 0
    """0 within the loop, 1 for the first `save` after it, and so on."""
    changed_after_loop: Sequence[str] = ()
    """The objects that the code between the loop's end and that save had changed."""

    def after_save(self, changed: Iterable[str]) -> "Position":
        """The position of one more `save` after the loop."""
        names = sorted({*self.changed_after_loop, *changed})
        return Position(self.loop_start, self.loop_end, self.saves_after_loop + 1, names)
