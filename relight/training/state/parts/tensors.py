"""Saves and restores an object whose state may hold sharded tensors."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from relight.training.session import Checkpoint
from relight.training.state import formats, shards
from relight.training.state.fingerprints import fingerprint
from relight.training.state.parts.part import Entry, Part, SavedObject
from relight.training.state.saved_ranks import SavedRanks, Version
from relight.training.state.trees import Key, leaves


class TensorPart(Part):
    """A part whose state may hold sharded tensors, which go into separate files for each rank."""

    is_copied_on_load = False
    """Whether `_load` copies the tensors, so that it can be given views of the mapped file."""
    is_loaded_in_place = False
    """Whether saved pieces are read straight into the live tensors, which spares their memory."""
    _is_merged_exactly: bool | None = None
    """After `_merge`, whether the ranks that held the same key had the same value for it."""

    def snapshot(self) -> SavedObject:
        outlined, pieces = shards.split(self.name, self._state(), self.context.rank)
        return SavedObject(outlined, shards=pieces)

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        if entry.get("file") is None:
            self._load(None)
            return
        ranks = SavedRanks(checkpoint)
        saved = self._saved(checkpoint, entry, ranks)
        if self._is_merged_exactly is not None:
            entry.pop("checksums", None)  # they are of the tensors that one saved rank had
        layouts, in_place = self._layouts(saved), self.is_loaded_in_place
        shards.warn_of_rivals(saved, layouts, is_resized=ranks.is_changed)
        self._load(shards.loaded(saved, checkpoint, layouts, in_place=in_place))

    def survives_resize(self, entry: Entry) -> bool:
        is_exact = self._is_merged_exactly
        return super().survives_resize(entry) if is_exact is None else is_exact

    def _saved(self, checkpoint: Checkpoint, entry: Entry, ranks: SavedRanks) -> Any:
        """Return the state that this rank goes on from, with its sharded tensors still unread."""
        outlined = formats.load_from(checkpoint, entry["file"], as_views=self.is_copied_on_load)
        among = ranks.peers if ranks.is_changed else None
        return shards.located(self.name, outlined, checkpoint, ranks.source, among)

    def _viewed(self, checkpoint: Checkpoint, version: Version) -> Any:
        """Return one version's state without reading any tensor. Plain ones are views of a file."""
        outlined = formats.load_from(checkpoint, version.entry["file"], as_views=True)
        return shards.located(self.name, outlined, checkpoint, version.ranks[0], version.ranks)

    def _merge(
        self, states: Iterable[Mapping[Any, Any]], keys: Collection[Any] | None = None
    ) -> dict[Any, Any]:
        """Take each of the keys, or every key, from the first of the states that has it.

        A new mesh may give this rank layers that other ranks held, as in other pipeline stages.
        """
        merged: dict[Any, Any] = {}
        self._is_merged_exactly = True
        for state in states:
            for key in (key for key in state if keys is None or key in keys):
                if key not in merged:
                    merged[key] = state[key]
                elif self._is_merged_exactly:
                    self._is_merged_exactly = _hash(merged[key]) == _hash(state[key])
        return merged

    def _state(self) -> Any:
        return self.target.state_dict()

    def _load(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def _layouts(self, saved: Any) -> Callable[[Key], Any]:
        """Return a function from a key to the live tensor that shows how to shard the saved one."""
        return dict(leaves(self._state())).get


def _hash(saved: Any) -> int:
    def stand_in(value: Any) -> Any:
        return repr(value.identity) if isinstance(value, shards.Stored) else None

    return fingerprint(saved, stand_in=stand_in)
