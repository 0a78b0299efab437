"""Copies the small values of an object at a step boundary, and leaves its large tensors in place.

A rescue's record holds the packed bytes. A survivor later unpacks each rank's record around its own
large tensors.
"""

import ctypes
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

from relight.training.state.fingerprints import bytes_of, is_dense

SMALL_BYTES = 64 << 10


def pack(value: Any, small_bytes: int = SMALL_BYTES) -> tuple[bytes, list[Any]]:
    """Return the value pickled without its tensors above `small_bytes`, and a list of those."""
    packer = _Packer(stream := io.BytesIO(), small_bytes)
    packer.fast = True  # no memo, so that equal values give equal bytes
    packer.dump(value)
    return stream.getvalue(), packer.large


def unpack(data: bytes, large: Sequence[Any]) -> Any:
    """Rebuild a value that any rank has packed, using this rank's `large` tensors."""

    class Unpacker(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return large.__getitem__ if found is _large_tensor else found

    return Unpacker(io.BytesIO(data)).load()


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, small_bytes: int) -> None:
        super().__init__(stream)
        self._small_bytes = small_bytes
        self.large: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if not is_dense(value):
            return NotImplemented
        if value.nbytes > self._small_bytes:
            self.large.append(value)
            return _large_tensor, (len(self.large) - 1,)
        data = bytes(bytes_of(value))
        return _small_tensor, (data, value.dtype, tuple(value.shape), value.device.type)


def _large_tensor(index: int) -> Any:
    """Mark a large tensor's place in a pickle. `unpack` replaces this function with a lookup."""
    raise LookupError("only `unpack` has the large tensors")


def _small_tensor(data: bytes, dtype: Any, shape: tuple[int, ...], device: str) -> Any:
    tensor = _torch().empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor.to(device)


def _torch() -> Any:
    return sys.modules.get("torch")
