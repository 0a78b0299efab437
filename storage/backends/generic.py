"""The backend for any other fsspec file system. `Store.probe` tests whether it can hold a run."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fsspec import AbstractFileSystem

from relight.storage.backends.base import Backend, Parts


class Generic(Backend):
    parts_in_order = True
    probe_rounds = 20

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        # fsspec's default `pipe_file` checks for the file and then writes it. That is not atomic,
        # but the probe's race on one machine might not show it.
        self.may_be_atomic = type(fs).pipe_file is not AbstractFileSystem.pipe_file or fs.async_impl

    def read(self, path: str, offset: int, limit: int) -> bytes | None:
        try:
            end = min(offset + limit, self._fs.size(path))
            return bytes(self._fs.cat_file(path, start=offset, end=end)) if end > offset else b""
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None

    def write(self, path: str, data: bytes, durable: bool) -> None:
        self._fs.pipe_file(path, data)

    def create(self, path: str, data: bytes) -> bool:
        try:
            self._fs.pipe_file(path, data, mode="create")
        except FileExistsError:
            return False
        return True

    def begin(self, path: str, size_bytes: int) -> Parts:
        file = self._fs.open(path, "wb")

        def put(number: int, offset: int, data: bytes) -> None:
            if file.tell() != offset:
                raise OSError("a write broke off, and this backend cannot repeat it")
            file.write(data)

        def abort() -> None:
            file.close()  # closing publishes the partial file
            self.remove([path])

        return Parts(put, file.close, abort)

    def names(self, folder: str, after: str) -> list[str]:
        try:
            paths = [path.rstrip("/") for path in self._fs.ls(folder, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [path.rpartition("/")[2] for path in paths if path != folder]

    def sizes(self, folder: str) -> dict[str, int]:
        found = self._fs.find(folder, detail=True)
        return {p.removeprefix(f"{folder}/"): i["size"] for p, i in found.items() if p != folder}

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                self._fs.rm_file(path)  # `rm` would expand `a[1]` to `a1`
