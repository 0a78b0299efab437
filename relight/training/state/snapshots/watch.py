"""Tells whether tensors that were left in place are still as they were at a step boundary.

A `Watch` serves a rescue, which may come at any moment. Hashing a large model at each step would
take too long, so it has torch flag each tensor that anything asks to write to, and hashes only the
tensors that cannot be flagged. `checked_writer` serves any copy that runs beside training.
"""

import ctypes
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import xxhash

from relight.training import torch_internals
from relight.training.session import Writer
from relight.training.state import formats
from relight.training.state.fingerprints import MemoryRange, digest, is_dense, place_of, sums_of
from relight.training.state.trees import leaves, mapped

HEAD_BYTES = 64
CHUNK_BYTES = 1 << 20
"""A chunk of this size stays in the processor's cache while it is copied, hashed and written."""


@dataclass(slots=True)
class _Watched:
    tensor: Any
    place: MemoryRange
    digest: int = 0
    """The tensor's last hash. Ranks that agree on it are still equal after the same updates."""
    is_current: bool = False
    """Whether the hash is of the tensor as it was at the boundary."""
    is_flagged: bool = False
    is_updated: bool = False
    is_edited: bool = True
    """Whether anything but an optimizer's step may have written to it since the boundary."""

    def may_be_written(self) -> bool:
        return not (self.is_flagged and torch_internals.is_unwritten(self.tensor))


class Watch:
    """Watches one object's large tensors from each step boundary to the next."""

    def __init__(self) -> None:
        self.has_own_updates = False
        """Whether an optimizer has changed a tensor with gradients that DDP had not averaged."""
        self._watched: list[_Watched] = []

    @property
    def tensors(self) -> list[Any]:
        return [each.tensor for each in self._watched]

    @property
    def places(self) -> list[MemoryRange]:
        return [each.place for each in self._watched]

    @property
    def hashed(self) -> list[Any]:
        """The tensors hashed at the boundary. They count as unchanged if a change is undone."""
        return [each.tensor for each in self._watched if each.is_current]

    def mark(self, weights: Sequence[Any], others: Sequence[Any], equal: Collection[int]) -> None:
        """Note a step boundary. `equal` has the ids of the weights that all ranks update alike.

        The `others`, such as buffers, are hashed each time and never flagged, because a program may
        resize them and torch cannot resize a flagged tensor.
        """
        earlier, self._watched = {each.place: each for each in self._watched}, []
        for index, tensor in enumerate([*weights, *others]):
            place = place_of(tensor)
            each = earlier.pop(place, None) or _Watched(tensor, place)
            each.tensor = tensor
            is_own = each.is_updated and id(tensor) not in equal
            self.has_own_updates |= is_own
            if each.is_edited or each.may_be_written() or is_own:
                each.digest, each.is_current = digest(tensor), True
            elif each.is_updated:
                each.is_current = False
            each.is_edited = each.is_updated = False
            each.is_flagged = index < len(weights)  # `set_flags` sets the flag, if it can.
            self._watched.append(each)

    def before_update(self) -> None:
        for each in self._watched:
            each.is_edited = each.is_edited or each.may_be_written()

    def after_update(self) -> None:
        for each in self._watched:
            each.is_updated |= each.is_flagged and each.may_be_written()

    def set_flags(self) -> None:
        """Flag the weights. Let all watches read their flags first: tensors may share a storage."""
        for each in self._watched:
            each.is_flagged = each.is_flagged and torch_internals.flag_writes(each.tensor)

    def rehash(self) -> None:
        """Hash the unchanged tensors at a save, so that all ranks' hashes are from one step."""
        for each in self._watched:
            if not self._may_differ(each):
                each.digest, each.is_current = digest(each.tensor), True

    def has_changed(self, *, trusts_flags: bool = True) -> bool:
        """Return True unless each tensor is proved to be as it was at the boundary."""
        return any(
            not each.is_current or digest(each.tensor) != each.digest
            for each in self._watched
            if self._may_differ(each) or (each.is_current and not trusts_flags)
        )

    def summary(self) -> int:
        """Return a hash that is equal on two ranks if their tensors were equal at the boundary.

        A tensor whose hash is out of date also contributes its first bytes. They prove no equality,
        but they reveal ranks that have drifted apart since their last hash, as in local SGD.
        """
        hasher = xxhash.xxh3_64()
        for each in self._watched:
            hasher.update(each.digest.to_bytes(8))
            address, size, order = each.place
            if not (each.is_current or order):
                hasher.update(ctypes.string_at(address, min(size, HEAD_BYTES)))
        return hasher.intdigest()

    def _may_differ(self, each: _Watched) -> bool:
        is_moved = place_of(each.tensor) != each.place
        return each.is_edited or each.is_updated or is_moved or each.may_be_written()


def checked_writer(name: str, state: Any, tensors: Iterable[Any], void: Exception) -> Writer:
    """Return a writer that raises `void` if it writes other bytes than `tensors` hold now."""
    places = set(map(place_of, tensors))
    watched = (leaf for _, leaf in leaves(state) if is_dense(leaf) and place_of(leaf) in places)
    storages = {place_of(whole): whole for whole in map(_whole_storage, watched) if whole.nbytes}
    expected = [(each.nbytes, each.is_cpu, digest(each)) for each in storages.values()]
    write = writer(name, state)

    def write_and_check(stream: Any) -> None:
        due = deque(expected)

        def write_piece(data: Any) -> int:
            # torch.save writes each storage in one piece, in the order in which it met them.
            if not due or len(data) != due[0][0]:
                stream.write(data)
            elif _write_and_hash(stream.write, memoryview(data), due[0][1]) == due[0][2]:
                due.popleft()
            return len(data)

        proxy: Any = SimpleNamespace(write=write_piece, flush=stream.flush)
        write(proxy)
        if due:
            raise void

    return write_and_check if expected else write


def writer(name: str, state: Any) -> Writer:
    """Return a writer that leaves the tensors' flags set, which plain `torch.save` would clear."""
    # JSON holds no tensors, and walking the generators' thousands of numbers would be slow.
    if name.endswith(".json"):
        return formats.unchecked_writer(name, state)
    storages: dict[Any, Any] = {}

    def unflagged(_: object, leaf: Any) -> Any:
        return torch_internals.alias(leaf, storages) if is_dense(leaf) and leaf.is_cpu else leaf

    return lambda stream: formats.unchecked_writer(name, mapped(state, unflagged))(stream)


def _whole_storage(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _write_and_hash(write: Callable[[Any], object], data: memoryview, is_cpu: bool) -> int:
    hasher = xxhash.xxh3_64()
    if is_cpu:
        for start in range(0, len(data), CHUNK_BYTES):
            write(chunk := bytes(data[start : start + CHUNK_BYTES]))  # training cannot change this
            hasher.update(chunk)
    else:  # torch has made a copy on the host already
        import numpy

        write(data)
        for sums in sums_of(numpy.frombuffer(data, numpy.uint8), numpy.int32):
            hasher.update(sums.tobytes())
    return hasher.intdigest()
