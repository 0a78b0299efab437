"""Hashes state dicts, to tell whether one has changed, or differs between ranks."""

import pickle
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import xxhash

Summaries = dict[int, Any]
"""Of the tensors that have been read whole, by their ids. The caller keeps those alive."""


def fingerprint(
    state: Any,
    *,
    known: Summaries | None = None,
    stand_in: Callable[[Any], Any] | None = None,
) -> int:
    """Hash all of a state, alike in any process. Of a sharded tensor, only this rank's piece.

    `stand_in` may give something to hash in place of a value, or else None.
    """

    def summary(value: Any) -> Any:
        if stand_in and (replaced := stand_in(value)) is not None:
            return replaced
        return _summary(value, known)

    digest = xxhash.xxh3_64()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update))
    pickler.fast = True  # no memo, which would tell one object from two equal ones
    pickler.persistent_id = summary  # type: ignore[method-assign]
    pickler.dump(state)
    return digest.intdigest()


def checksum(tensors: Sequence[Any]) -> int:
    """The tensors' bytes are added up on their own device, which a hash could not be."""
    sums = []
    for data in map(as_bytes, tensors):
        is_aligned = len(data) % 4 == data.storage_offset() % 4 == 0
        words = data.view(sys.modules["torch"].int32) if is_aligned else data
        sums.append(words.sum(dtype=words.dtype))
    return hash(tuple(total.item() for total in sums))


def as_bytes(tensor: Any) -> Any:
    flat = tensor.detach().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=sys.modules["torch"].contiguous_format)
    return flat.view(sys.modules["torch"].uint8)


def _summary(value: Any, known: Summaries | None) -> Any:
    """What to hash in place of the value, or None for its own pickle."""
    if type(value) is set:
        return sorted(map(repr, value))
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if known is None:
            return _tensor_summary(value)
        if id(value) not in known:
            known[id(value)] = _tensor_summary(value)
        return known[id(value)]
    return None


def _tensor_summary(tensor: Any) -> Any:
    import torch

    from relight.training.state.shards import local

    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "empty"
    piece = local(tensor)
    if piece.is_quantized:
        piece = piece.dequantize()
    elif piece.layout != torch.strided:
        sparse = piece.to_sparse_coo().coalesce()
        return [sparse.indices(), sparse.values()]
    flat = piece.reshape(-1).resolve_conj().cpu()
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8).numpy().data
    return str(piece.dtype), tuple(piece.shape), xxhash.xxh3_64_intdigest(data)
