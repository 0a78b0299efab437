"""The place in the program at which a checkpoint was taken."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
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
    """The epoch that was under way or was next. None outside `State.epochs`."""
    earlier_starts: Sequence[int] = ()
    """The steps at which this epoch's earlier loops began."""
    earlier_loops: int = 0
    """Outside `State.epochs`, how many loops of the same kind had ended."""
    follows_epochs: bool = False
    saves_after_loop: int = 0
    """0 within the loop, 1 for the first `save` after it, and so on."""

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Position":
        """Format 2 has only the bounds of a `steps` loop, and format 1 has nothing."""
        known = {each.name: saved[each.name] for each in fields(cls) if each.name in saved}
        if "kind" not in saved and (
            length := saved.get("loop_end", 0) - saved.get("loop_start", 0)
        ):
            known |= {"kind": "steps", "earlier_loops": saved["loop_start"] // length}
        return cls(**known)

    @property
    def is_in_loop(self) -> bool:
        return self.kind in ("steps", "batches")
