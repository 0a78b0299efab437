"""One of the objects that a `State` looks after."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from relight.training.session import Checkpoint, NotRescued, current
from relight.training.state import formats
from relight.training.state.fingerprints import fingerprint

Entry = dict[str, Any]
"""What `state.json` says about one object."""


@dataclass(frozen=True)
class Snapshot:
    """What one rank has to save of an object."""

    state: Any
    """None if there is nothing."""
    entry: Entry = field(default_factory=dict)
    buffers: dict[str, Any] = field(default_factory=dict)
    """The items of a module's state that may differ by rank while the rest is equal."""
    shards: dict[str, Any] = field(default_factory=dict)
    """What goes into each file of this rank's pieces of sharded tensors."""


class Part:
    """Any object with `state_dict` and `load_state_dict`."""

    is_large = False
    """Whether loading it takes long, and so is done as seldom as can be."""
    has_buffers = False
    is_optimizer = False
    is_kept_equal = False
    """Whether, once it is equal on all ranks, a data-parallel loop keeps it so."""

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self.target = target
        self.file = name + formats.suffix()
        self.context = current().context
        self.is_iterable = isinstance(target, Iterable) and not self.is_large

    def snapshot(self) -> Snapshot:
        return Snapshot(self.target.state_dict())

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        self.target.load_state_dict(read(self.name, checkpoint, entry))

    def checked_state(self) -> dict[str, Any]:
        """The live tensors that a load must leave with the very bytes that were saved."""
        return {}

    def end_set_up(self) -> None:
        """Called before the program's first loop."""

    def end_step(self) -> None:
        """Called after each step."""

    def end_epoch(self) -> None:
        """Called after the code below an epoch's inner loop."""
        self.end_step()

    def resume(self) -> None:
        """Called where the resumed program reaches the loop of its checkpoint."""

    def withdraw_place(self) -> None:
        """Called at a resume between two epochs. A new pass must not go on with the last one."""
        if self.is_iterable:
            iter(self.target)

    def is_resumed(self) -> bool:
        """False for a loader whose restored place no iterator has taken up yet."""
        return True

    def survives_resize(self, entry: Entry) -> bool:
        """Whether it means the same at another number of workers."""
        return not (self.is_iterable or entry.get("by_rank"))

    def fingerprint(self) -> int | None:
        """Changes when the state does. A loader has none, since asking would start its iterator."""
        return None if self.is_iterable else fingerprint(self.target.state_dict())

    def is_settled(self) -> bool:
        """False for gradients after the first step, which the next may or may not add to."""
        return True

    def at_boundary(self) -> Any:
        """What a step may change before its update. Large tensors in it are watched, not copied."""
        if (snapshot := self.snapshot()).shards:
            raise NotRescued(f"{self.name} is sharded")
        return snapshot

    def large_tensors(self) -> list[Any]:
        """The rest of its state, which only an update changes."""
        return []

    def averaged_tensors(self) -> list[Any]:
        """Those of `large_tensors` that every rank updates alike, as DDP averages the gradients."""
        return []

    def can_stand_in(self, at_boundary: Any) -> bool | None:
        """Whether this rank's record serves for a rank that left none.

        With None, it does if the last save found the ranks equal and `is_kept_equal` is set.
        """
        return None

    def rescued(self, at_boundary: Any) -> Snapshot:
        """Its state at a boundary, from what `at_boundary` gave then, on this or another rank."""
        assert isinstance(at_boundary, Snapshot)
        return at_boundary

    def watch_updates(
        self, before: Callable[[], None], after: Callable[[], None] = lambda: None
    ) -> bool:
        """If it is or holds an optimizer, call these around each update, and return True."""
        return False

    def takes_buffers(self, rank: int) -> bool:
        """Whether that rank's next forward pass starts from rank 0's buffers, and not its own."""
        return False

    def weights(self) -> Iterator[tuple[str, Any]]:
        """The tensors that must be finite, by name."""
        return iter(())


def read(name: str, checkpoint: Checkpoint, entry: Entry) -> Any:
    """An object's saved state, with any sharded tensors made whole."""
    if (file := entry.get("file")) is None:
        return None
    state = formats.load_from(checkpoint, file)
    if not file.endswith(".pt"):
        return state
    from relight.training.state import shards

    return shards.join(name, state, checkpoint, layout_of=lambda key: None)
