"""Saves and restores an object whose state may hold sharded tensors."""

from collections.abc import Callable
from typing import Any

from relight.training.session import Checkpoint
from relight.training.state import formats, shards
from relight.training.state.parts.part import Entry, Part, Snapshot
from relight.training.state.trees import Key, leaves


class TensorPart(Part):
    """An object whose state may hold sharded tensors."""

    is_copied_on_load = False

    def snapshot(self) -> Snapshot:
        whole, pieces = shards.split(self.name, self._state(), self.context.rank)
        return Snapshot(whole, shards=pieces)

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        if (file := entry.get("file")) is None:
            self._load(None)
            return
        whole = formats.load_from(checkpoint, file, as_views=self.is_copied_on_load)
        self._load(shards.join(self.name, whole, checkpoint, self._layouts(whole)))

    def _state(self) -> Any:
        return self.target.state_dict()

    def _load(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def _layouts(self, saved: Any) -> Callable[[Key], Any]:
        """Finds the live tensor that shows how the one at a key should be sharded."""
        # Asked only if need be, since an object that was never fitted may have no state to give.
        was_sharded = any(getattr(leaf, "is_meta", False) for _, leaf in leaves(saved))
        return dict(leaves(self._state() if was_sharded else {})).get
