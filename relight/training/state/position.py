"""The place in the program at which a checkpoint was taken.

`Loops` keeps it up to date, and `Resume` finds its way back by it. The field names are stored.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

Kind = Literal["own loop", "steps", "batches", "between epochs", "left the epochs"]


@dataclass(frozen=True)
class Position:
    kind: Kind = "own loop"
    """The loop that was running, or where the program stood among its epochs."""
    loop_start: int = 0
    """How many steps were done before that loop began."""
    loop_end: int = 0
    """The total that was given to `steps`."""
    batches: int = 0
    """How many batches had been taken from the iterable that was given to `batches`."""
    epoch: int | None = None
    """The epoch that was under way or was next. It is None outside `State.epochs`."""
    earlier_starts: Sequence[int] = ()
    """The steps at which this epoch's earlier loops began."""
    earlier_loops: int = 0
    """Outside `State.epochs`, how many loops of the same kind had ended."""
    follows_epochs: bool = False
    """Whether this loop came after `State.epochs` had ended."""
    was_left: bool = False
    """Whether the program had left that loop early, as by `break`."""
    saves_after_loop: int = 0
    """How many times the program had called `save` after the loop."""

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Position":
        """Read a stored position. Format 2 has only a `steps` loop's bounds, and format 1 none."""
        known = {each.name: saved[each.name] for each in fields(cls) if each.name in saved}
        if "kind" not in saved and (
            length := saved.get("loop_end", 0) - saved.get("loop_start", 0)
        ):
            known |= {"kind": "steps", "earlier_loops": saved["loop_start"] // length}
        return cls(**known)

    def entering(self, kind: Kind, total: int, step: int, is_first: bool) -> "Position":
        """Return the position in a loop that begins outside `State.epochs`, after `step` steps.

        `is_first` says that the loop is the attempt's first. It continues this position's loop
        after a resume, with a higher total or after a `break`. The exception is a resumed program
        that has itself skipped the finished loop, and begins the next one.
        """
        has_skipped = self.loop_start > 0 and step == self.loop_end < total
        goes_on = step < self.loop_end or (is_first and not has_skipped)
        if goes_on and self.kind in (kind, "own loop"):
            return replace(self, kind=kind, loop_end=total, saves_after_loop=0)
        earlier = self.earlier_loops + 1 if self.kind == kind else 0
        follows = self.follows_epochs or self.epoch is not None
        return Position(kind, step, total, earlier_loops=earlier, follows_epochs=follows)

    @property
    def is_in_loop(self) -> bool:
        return self.kind in ("steps", "batches")
