"""One of the objects that a `State` looks after."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from relight.training import formats
from relight.training.fingerprints import fingerprint
from relight.training.session import Checkpoint, Writer, current

Entry = dict[str, Any]
"""What `state.json` says about one object."""


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Part:
    """Any object with `state_dict` and `load_state_dict`. Rank 0's copy is the one saved."""

    is_large = False
    """Whether loading it takes long, and so is done as seldom as can be."""

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self.target = target
        self.file = name + formats.suffix()
        self.context = current().context
        self.is_iterable = isinstance(target, Iterable) and not self.is_large

    def snapshot(self) -> tuple[Entry, dict[str, Writer]]:
        """The object's entry, and this rank's files."""
        return {"file": self.file}, self._on_rank_0(self.target.state_dict())

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        self.target.load_state_dict(read(self.name, checkpoint, entry))

    def end_set_up(self) -> None:
        """Called before the program's first loop."""

    def note_modes(self) -> None:
        """Called at the end of a step that is saved. An `eval()` after the loop is no training."""

    def restore_modes(self) -> None:
        """Switch back what the checkpoint had frozen, or put in `eval()`."""

    def fingerprint(self) -> int | None:
        """Changes when the state does. A loader has none, since asking would start its iterator."""
        return None if self.is_iterable else fingerprint(self.target.state_dict())

    def weights(self) -> Iterator[tuple[str, Any]]:
        """The tensors that must be finite, by name."""
        return iter(())

    def _on_rank_0(self, state: Any) -> dict[str, Writer]:
        return {self.file: formats.writer(self.file, state)} if self.context.rank == 0 else {}


def part(name: str, target: Stateful) -> Part:
    if not name.isidentifier():
        raise ValueError(f"State's names become file names: {name!r} should be an identifier.")
    for method in ("state_dict", "load_state_dict"):
        if not callable(getattr(target, method, None)):
            raise TypeError(f"State cannot keep {name}: {type(target).__name__} has no {method}().")
    if not sys.modules.get("torch"):
        return Part(name, target)
    from relight.training.torch_parts import torch_part

    return torch_part(name, target)


def read(name: str, checkpoint: Checkpoint, entry: Entry) -> Any:
    """An object's saved state, with any sharded tensors made whole."""
    file = entry["file"]
    state = formats.load(checkpoint.fetch([file]) / file)
    if not file.endswith(".pt"):
        return state
    from relight.training import shards

    return shards.join(name, state, checkpoint, layout_of=lambda key: None)
