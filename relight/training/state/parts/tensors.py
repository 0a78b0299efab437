"""Saves and restores an object whose state may hold sharded tensors."""

from collections.abc import Callable
from typing import Any

from relight.training.session import Checkpoint
from relight.training.state import formats, shards
from relight.training.state.parts.part import Entry, Part, SavedObject
from relight.training.state.trees import Key, leaves


class TensorPart(Part):
    """A part whose state may hold sharded tensors, which go into separate files for each rank."""

    is_copied_on_load = False
    """Whether `_load` copies the tensors, so that it can be given views of the mapped file."""

    def snapshot(self) -> SavedObject:
        outlined, pieces = shards.split(self.name, self._state(), self.context.rank)
        return SavedObject(outlined, shards=pieces)

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        if (file := entry.get("file")) is None:
            self._load(None)
            return
        outlined = formats.load_from(checkpoint, file, as_views=self.is_copied_on_load)
        self._load(shards.join(self.name, outlined, checkpoint, self._layouts(outlined)))

    def _state(self) -> Any:
        return self.target.state_dict()

    def _load(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def _layouts(self, saved: Any) -> Callable[[Key], Any]:
        """Return a function from a key to the live tensor that shows how to shard the saved one."""
        # Ask for the live state only if necessary: an object that was never fitted may have none.
        was_sharded = any(getattr(leaf, "is_meta", False) for _, leaf in leaves(saved))
        return dict(leaves(self._state() if was_sharded else {})).get
