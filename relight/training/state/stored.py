"""Opens a checkpoint that lies outside this attempt: another run's, a model's, or a folder."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from relight.training.session import Checkpoint

if TYPE_CHECKING:
    from relight.run.model import Commit, ModelInfo

Readable: TypeAlias = "Checkpoint | Commit | ModelInfo | str | os.PathLike[str]"


@contextmanager
def opened(source: Readable, storage_options: Mapping[str, Any] | None) -> Iterator[Checkpoint]:
    """Open the source as a `Checkpoint`. Downloaded files are deleted when the block ends."""
    if isinstance(source, Checkpoint):
        yield source
    elif isinstance(source, str | os.PathLike):
        yield _in_folder(Path(source))
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield _in_storage(source, storage_options, Path(folder))


def _in_folder(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder: `relight fetch` downloads checkpoints.")
    names = tuple(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return Checkpoint(0, {}, str(folder), names, lambda _: folder)


def _in_storage(
    source: Commit | ModelInfo, options: Mapping[str, Any] | None, folder: Path
) -> Checkpoint:
    # Imported late, since a trainer that reads no other run needs neither fsspec nor pydantic.
    from relight.storage import transfer
    from relight.storage.store import Store

    store = Store(source.url, options)

    def fetch(names: Collection[str] | None) -> Path:
        wanted = [file for file in source.files if names is None or file.name in names]
        transfer.download(store, "", wanted, folder)
        return folder

    names = tuple(file.name for file in source.files)
    return Checkpoint(source.step, source.metrics, source.url, names, fetch)
