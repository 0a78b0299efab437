"""Keeps the results of `relight.cached` in a node's memory, across attempts.

A trainer writes each result into a memfd (a file that exists only in memory), which its worker then
holds open. A symlink in the node's scratch folder leads to the memfd through /proc, so every rank
on the node can map it.
"""

import fcntl
import mmap
import os
import pickle
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from relight.runtime.protocol import buffers
from relight.runtime.trainer.cache_keys import Keys, NotKept
from relight.runtime.trainer.memory import limit_bytes
from relight.training import generators

MAX_RESULTS = 200
MAX_MEMORY_SHARE = 0.5
"""The share of the container's memory, or else the node's, that a run's results may take."""
ALIGNMENT = 64


class KeptResults:
    """The worker's side: it holds its trainers' results open, so that they outlive an attempt."""

    def __init__(self) -> None:
        self._fds: dict[Path, int] = {}
        self._attempt_began_at = 0.0

    def begin_attempt(self) -> None:
        self._attempt_began_at = time.time()

    def keep(self, file: str, link: Path) -> None:
        """Hold the result in `file` open, and point `link` at it.

        Results of the same function that this attempt has not used are released. Otherwise a
        function whose inputs differ in each attempt would fill the node's memory.
        """
        for earlier in [each for each in self._fds if each.name[:8] == link.name[:8]]:
            with open(f"{earlier}.lock") as lock, suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.stat(lock.name).st_mtime < self._attempt_began_at:
                    os.close(self._fds.pop(earlier))
        self._fds[link] = os.open(file, os.O_RDONLY)
        link.unlink(missing_ok=True)
        link.symlink_to(buffers.path_of(self._fds[link]))

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])


class Cache:
    """The trainer's side: the first rank on a node computes a result, and all of them map it."""

    def __init__(self, folder: Path, keep: Callable[[int, Path], None]) -> None:
        """`keep(fd, link)` asks the worker to hold the file open and to point `link` at it."""
        self._folder, self._keep, self._keys = folder, keep, Keys()

    def get(self, name: str, inputs: Mapping[str, Any], compute: Callable[[], Any]) -> Any:
        key = self._keys.key(name, inputs)
        self._folder.mkdir(exist_ok=True)
        with (self._folder / f"{key}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.utime(lock.name, (time.time(),) * 2)  # Tells the worker that this attempt uses it.
            if not _is_kept(link := self._folder / key):
                self._fill(link, compute)
            return _load(link)

    def _fill(self, link: Path, compute: Callable[[], Any]) -> None:
        random_states = generators.capture()
        try:
            result = compute()
        finally:
            generators.restore(random_states)
        pieces = _pieces(result)
        kept = list(filter(_is_kept, self._folder.iterdir()))
        size_bytes = sum(len(piece) for piece in pieces) + sum(k.stat().st_size for k in kept)
        if size_bytes > (most := MAX_MEMORY_SHARE * limit_bytes()):
            raise NotKept(
                f"the cached results would take {size_bytes / 1e9:.3g} GB of the node's memory, "
                f"and {most / 1e9:.3g} GB is the limit"
            )
        if len(kept) >= MAX_RESULTS:
            raise NotKept(f"a node keeps at most {MAX_RESULTS} results")
        with open(buffers.create(f"relight-cached-{link.name}"), "wb") as file:
            pickle.dump([len(piece) for piece in pieces], file)
            for piece in pieces:
                file.seek(_aligned(file.tell()))
                file.write(piece)
            file.flush()
            self._keep(file.fileno(), link)


def _is_kept(link: Path) -> bool:
    """Return whether a worker still holds this result.

    Once the worker is gone, the link leads nowhere, or to an unrelated process's file.
    """
    with suppress(OSError):
        return f"relight-cached-{link.name}" in os.readlink(link.readlink())
    return False


def _pieces(result: Any) -> list[memoryview]:
    """Return the result's pickle, followed by the memory of each of its arrays and tensors."""
    parts: list[bytes] = []
    buffers: list[pickle.PickleBuffer] = []
    try:
        _Pickler(SimpleNamespace(write=parts.append), 5, buffer_callback=buffers.append).dump(
            result
        )
    except NotKept:
        raise
    except Exception as error:
        raise NotKept(f"its result cannot be pickled: {error}") from None
    return [memoryview(b"".join(parts)), *(buffer.raw() for buffer in buffers)]


def _load(link: Path) -> Any:
    with link.open("rb") as file:
        sizes, pieces, end = pickle.load(file), [], file.tell()
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    for size in sizes:
        start, end = _aligned(end), _aligned(end) + size
        pieces.append(memory[start:end])
    return pickle.loads(pieces[0], buffers=pieces[1:])


def _aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


class _Pickler(pickle.Pickler):
    """Pickles tensors out of band, as NumPy does arrays. Views of a storage share one buffer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._storages: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if not ((torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor)):
            return NotImplemented
        if not value.is_cpu:
            raise NotKept(f"its result has a tensor on {value.device}. Move it there afterwards")
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided
        if not is_plain or value.is_quantized or value.is_conj() or value.is_neg():
            return NotImplemented
        if not value.untyped_storage().nbytes():
            return NotImplemented
        if (address := (storage := value.untyped_storage()).data_ptr()) not in self._storages:
            self._storages[address] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        layout = value.storage_offset(), tuple(value.shape), value.stride()
        return _tensor, (self._storages[address], value.dtype, layout, value.requires_grad)


def _tensor(memory: Any, dtype: Any, layout: tuple[Any, ...], requires_grad: bool) -> Any:
    import torch

    storage = torch.from_numpy(memory).untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
    return tensor.requires_grad_(requires_grad)
