"""Remembers the objects as they were at a step boundary, while the next step goes on.

What is small is copied. Large tensors are left in place, since a loop seldom changes them before
the optimizer's step, and a `Guard` tells whether this one has.
"""

import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import xxhash

from relight.training import torch_internals
from relight.training.state.fingerprints import as_bytes

SMALL_BYTES = 64 << 10
HEAD_ELEMENTS = 16
"""How much of each large tensor is read at every boundary."""


def pack(value: Any, small_bytes: int = SMALL_BYTES) -> tuple[bytes, list[Any]]:
    """A copy of the value without the tensors above `small_bytes`, and a list of those."""
    packer = _Packer(stream := io.BytesIO(), small_bytes)
    packer.fast = True  # no memo, so that equal values give equal bytes
    packer.dump(value)
    return stream.getvalue(), packer.large


def unpack(data: bytes, large: Sequence[Any]) -> Any:
    """The value that was packed, on this or another rank, around this rank's large tensors."""

    class Unpacker(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return large.__getitem__ if found is _large_tensor else found

    return Unpacker(io.BytesIO(data)).load()


class Guard:
    """Tells whether an object's large tensors are still as they were at the last boundary.

    Three cheap signs are read at each boundary: where the tensors lie, how often a parameter was
    changed in place, and their first elements.
    """

    def __init__(self) -> None:
        self.tensors: Sequence[Any] = ()
        self.digest = 0
        """Of the first elements, so that it can be compared with another rank's."""
        self._addresses: list[int] = []
        self._versions: list[int] = []
        self._heads: dict[Any, list[Any]] = {}

    def mark(self, tensors: Sequence[Any]) -> None:
        self.tensors = tensors
        if (addresses := [tensor.data_ptr() for tensor in tensors]) != self._addresses:
            self._addresses, self._heads = addresses, {}
            for tensor in tensors:
                head = tensor.detach().as_strided((min(HEAD_ELEMENTS, tensor.numel()),), (1,))
                self._heads.setdefault(tensor.device, []).append(as_bytes(head))
        self._versions, self.digest = self._read_versions(), self._read_heads()

    def has_changed(self) -> bool:
        now = [each.data_ptr() for each in self.tensors], self._read_versions(), self._read_heads()
        return now != (self._addresses, self._versions, self.digest)

    def _read_versions(self) -> list[int]:
        # Not of buffers, which DDP overwrites with equal values in each forward pass.
        parameters = (each for each in self.tensors if isinstance(each, _torch().nn.Parameter))
        return list(map(torch_internals.version, parameters))

    def _read_heads(self) -> int:
        joined = (_torch().cat(heads).cpu().numpy().tobytes() for heads in self._heads.values())
        return xxhash.xxh3_64_intdigest(b"".join(joined))


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, small_bytes: int) -> None:
        super().__init__(stream)
        self._small_bytes = small_bytes
        self.large: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if not (_torch() and _torch().is_tensor(value)):
            return NotImplemented
        if value.nbytes > self._small_bytes:
            self.large.append(value)
            return _large_tensor, (len(self.large) - 1,)
        data = as_bytes(value).cpu().numpy().tobytes()
        return _small_tensor, (data, value.dtype, tuple(value.shape), value.device.type)


def _large_tensor(index: int) -> Any:
    raise LookupError("only `unpack` has the large tensors")


def _small_tensor(data: bytes, dtype: Any, shape: tuple[int, ...], device: str) -> Any:
    tensor = _torch().empty(shape, dtype=dtype, device="cpu")
    as_bytes(tensor).numpy().data[:] = data
    return tensor.to(device)


def _torch() -> Any:
    return sys.modules.get("torch")
