"""Saves each rank's pieces of sharded tensors, and reads them back at any number of workers.

torch.distributed.checkpoint works out which pieces overlap. Its files are not used: their index
is a pickle, and writing it takes collectives that would hold up training.
"""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from relight.training import torch_internals
from relight.training.session import Checkpoint, current
from relight.training.state import formats
from relight.training.state.trees import Key, dotted, leaves, mapped

Indexes = Mapping[str, Mapping[str, Any]]
"""Each rank's index file, which says where its piece of each tensor lies in the full tensor."""


def split(name: str, state: Any, rank: int) -> tuple[Any, dict[str, Any]]:
    """Return the state with meta tensors for its sharded ones, and this rank's pieces as files."""
    sharded = {dotted(key): leaf for key, leaf in leaves(state) if is_sharded(leaf)}
    if not sharded:
        return state, {}
    outlined = mapped(state, lambda _, leaf: _outline(leaf) if is_sharded(leaf) else leaf)
    own = {key: tensor for key, tensor in sharded.items() if _is_first_replica(tensor)}
    if not own:
        return outlined, {}
    boxes = {key: _box(tensor) for key, tensor in own.items()}
    index = {key: {"offsets": box.offsets, "sizes": box.sizes} for key, box in boxes.items()}
    pieces = {key: tensor.detach().to_local() for key, tensor in own.items()}
    stem = f"shards/{name}/{rank}"
    return outlined, {f"{stem}.json": index, f"{stem}.pt": pieces}


def join(name: str, outlined: Any, checkpoint: Checkpoint, layout_of: Callable[[Key], Any]) -> Any:
    """Return the saved state, with each tensor sharded like the live one that `layout_of` finds."""
    unfilled: dict[str, torch.Tensor] = {}

    def lay_out(key: Key, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        layout = layout_of(key)
        if leaf.is_meta:
            unfilled[dotted(key)] = tensor = _allocate(leaf, layout)
            return tensor
        if is_sharded(layout) and leaf.shape == layout.shape and key[-1] != "step":
            return _distribute(leaf, layout)
        return leaf

    state = mapped(outlined, lay_out)
    if unfilled:
        _fill(unfilled, f"shards/{name}", checkpoint)
    return state


def check(name: str, outlined: Any, indexes: Indexes) -> None:
    """Refuse to save a state that `join` could not put together from all ranks' pieces."""
    own = {file: index for file, index in indexes.items() if _is_index(file, f"shards/{name}")}
    for key, leaf in leaves(outlined):
        if isinstance(leaf, torch.Tensor) and leaf.is_meta:
            pieces = _pieces(dotted(key), own).values()
            if (saved := sum(math.prod(piece["sizes"]) for piece in pieces)) != leaf.numel():
                current().mistake(
                    f"{name} could not be loaded again: the ranks' pieces of {dotted(key)!r} have "
                    f"{saved} elements, and the tensor has {leaf.numel()}. Every rank that holds a "
                    "piece must give it to State under the same name, and no tensor may be on "
                    "the meta device."
                )


def is_sharded(value: object) -> bool:
    # Importing DTensor is slow, and nobody can have one without having done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's piece of a sharded tensor, or all of a plain one, detached."""
    piece: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return piece


def _outline(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _is_first_replica(tensor: Any) -> bool:
    coordinate = tensor.device_mesh.get_coordinate()
    return coordinate is not None and not any(
        position and placement.is_replicate()
        for position, placement in zip(coordinate, tensor.placements, strict=True)
    )


def _is_index(file: str, folder: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(folder)}/\d+\.json", file))


def _pieces(key: str, indexes: Indexes) -> dict[str, Any]:
    """Return a tensor's distinct pieces, each keyed by the first index file that lists it.

    There may be duplicates, because a tensor on a submesh, such as `mesh["dp"]`, is saved once by
    each submesh.
    """
    holders: dict[Any, str] = {}
    for file, index in indexes.items():
        if piece := index.get(key):
            holders.setdefault((*piece["offsets"], *piece["sizes"]), file)
    return {file: indexes[file][key] for file in holders.values()}


def _box(tensor: Any) -> Any:
    """Return the offsets and sizes of this rank's piece within the full tensor."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    if not is_sharded(tensor):
        return ChunkStorageMetadata(torch.Size([0] * tensor.ndim), tensor.shape)
    return torch_internals.local_chunk(tensor)


def _allocate(outline: torch.Tensor, layout: Any) -> torch.Tensor:
    if not is_sharded(layout):
        return torch.empty_like(outline, device="cpu")
    if outline.shape == layout.shape:
        return torch.empty_like(layout, dtype=outline.dtype)
    from torch.distributed.tensor import empty

    return empty(outline.shape, dtype=outline.dtype, device_mesh=layout.device_mesh)


def _distribute(tensor: torch.Tensor, layout: Any) -> torch.Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, layout.device_mesh, layout.placements, src_data_rank=None)


def _fill(tensors: dict[str, torch.Tensor], folder: str, checkpoint: Checkpoint) -> None:
    reads = _plan(tensors, folder, checkpoint)
    contents = checkpoint.mapped(*reads)
    for file, items in reads.items():
        pieces = formats.loads(file, contents.pop(file), as_views=True)
        for item in items:
            key = item.dest_index.fqn
            source = pieces[key][_slices(item.storage_offsets, item.lengths)]
            local(tensors[key])[_slices(item.dest_offsets, item.lengths)].copy_(source)


def _plan(
    tensors: dict[str, torch.Tensor], folder: str, checkpoint: Checkpoint
) -> dict[str, list[Any]]:
    """Return the slices that this rank must copy out of each shard file."""
    from torch.distributed.checkpoint import metadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    indexes = [file for file in checkpoint.files if _is_index(file, folder)]
    saved = {file: formats.loads(file, data) for file, data in checkpoint.mapped(*indexes).items()}
    reads = defaultdict(list)
    for key, tensor in tensors.items():
        # Prefer the ranks of the tensor's own submesh. Another submesh may have saved different
        # values under the same name.
        mesh = _ranks_of(tensor) if is_sharded(tensor) else []
        near = {file: saved[file] for rank in mesh if (file := f"{folder}/{rank}.json") in saved}
        pieces = _pieces(key, near | saved)
        holders = list(pieces)
        boxes = [metadata.ChunkStorageMetadata(**piece) for piece in pieces.values()]
        stored = metadata.TensorStorageMetadata(metadata.TensorProperties(), tensor.shape, boxes)
        items = create_read_items_for_chunk_list(key, stored, [_box(tensor)])
        if sum(item.lengths.numel() for item in items) != local(tensor).numel():
            raise ValueError(f"the pieces in {folder} do not add up to {key}")
        for item in items:
            if item.lengths.numel():
                holder = holders[item.storage_index.index or 0]
                reads[holder.removesuffix(".json") + ".pt"].append(item)
    return reads


def _ranks_of(sharded: Any) -> list[int]:
    return list(sharded.device_mesh.mesh.flatten().tolist())


def _slices(offsets: torch.Size, lengths: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(at, at + length) for at, length in zip(offsets, lengths, strict=True))
