"""The objects of a stored checkpoint, whose tensors stay on disk until they are written out."""

import mmap
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from relight.training.session import Checkpoint
from relight.training.state.parts.pretrained import Notes
from relight.training.state.trees import mapped

MODEL = "model"


@dataclass(frozen=True)
class Lazy:
    """A tensor that has yet to be read."""

    outline: torch.Tensor
    """A meta tensor with its shape and dtype."""
    load: Callable[[], torch.Tensor]

    def to(self, dtype: torch.dtype) -> "Lazy":
        return Lazy(self.outline.to(dtype), lambda: self.load().to(dtype))


@dataclass(frozen=True)
class StoredObject:
    state: Any
    """The state dict, with a `Lazy` for each tensor."""
    by_rank: dict[int, Any] = field(default_factory=dict)
    """What other ranks hold under the same keys as `state`, with different values."""
    notes: Notes = field(default_factory=dict)


@dataclass(frozen=True)
class Contents:
    """The objects that a checkpoint holds. Only those that are asked for are downloaded."""

    readers: dict[str, Callable[[], StoredObject]]
    models: list[str]
    """The names of the objects that are known to be modules."""


class Files:
    """Maps a checkpoint's files, and keeps only the pages of one tensor in memory."""

    def __init__(self, source: Checkpoint) -> None:
        self._source, self._maps = source, dict[str, memoryview]()
        self.names = source.files

        def fetch(names: Collection[str] | None) -> Path:
            return source.path if names is None else source.fetch(names)

        self.checkpoint = Checkpoint(source.step, {}, source.url, self.names, fetch, self._mapped)

    def content(self, name: str) -> memoryview:
        return self._mapped([name])[name]

    def lazy(self, like: torch.Tensor, load: Callable[[], torch.Tensor]) -> Lazy:
        def load_alone() -> torch.Tensor:
            # Nothing writes to the mapped pages, so the kernel can read them again from the file.
            for view in self._maps.values():
                if isinstance(view.obj, mmap.mmap):
                    view.obj.madvise(mmap.MADV_DONTNEED)
            return load()

        return Lazy(torch.empty(like.shape, dtype=like.dtype, device="meta"), load_alone)

    def with_lazy_tensors(self, state: Any) -> Any:
        """Put a `Lazy` in place of each tensor, which must be a view of a mapped file."""

        def change(_: object, leaf: Any) -> Any:
            return self.lazy(leaf, leaf.detach().to_dense) if torch.is_tensor(leaf) else leaf

        return mapped(state, change)

    def _mapped(self, names: Collection[str]) -> dict[str, memoryview]:
        self._maps |= self._source.mapped(*(name for name in names if name not in self._maps))
        return {name: self._maps[name] for name in names}
