"""Opens a checkpoint that lies outside this attempt: another run's, a model's, or a folder."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from relight.training.session import Checkpoint

if TYPE_CHECKING:
    from relight.run.model import Commit, File, ModelInfo
    from relight.storage.store import Store

Readable: TypeAlias = "Checkpoint | Commit | ModelInfo | str | os.PathLike[str]"


@contextmanager
def opened(source: Readable, storage_options: Mapping[str, Any] | None) -> Iterator[Checkpoint]:
    """Open the source as a `Checkpoint`. Downloaded files are deleted when the block ends."""
    if isinstance(source, Checkpoint):
        yield source
    elif isinstance(source, str | os.PathLike) and not _is_in_pieces(Path(source)):
        yield _in_folder(Path(source))
    else:
        # Imported late, since a trainer that reads no other run needs neither fsspec nor pydantic.
        from relight.storage import pieces
        from relight.storage.store import Store

        with tempfile.TemporaryDirectory() as folder:
            if isinstance(source, str | os.PathLike):
                store = pieces.WholeFiles(Store(source))
                yield in_storage(store, store.survey(), Path(folder))
            else:
                store = pieces.WholeFiles(Store(source.url, storage_options))
                found = in_storage(store, source.files, Path(folder))
                yield replace(found, step=source.step, metrics=source.metrics)


def _is_in_pieces(folder: Path) -> bool:
    """Whether this is a checkpoint's folder in a run's storage, which may lack some whole files."""
    from relight.storage.pieces import CHANGES, INDEXES

    return (folder / INDEXES).is_dir() and any(folder.rglob(f"*{CHANGES}"))


def _in_folder(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder: `relight fetch` downloads checkpoints.")
    files = filter(Path.is_file, folder.rglob("*"))
    names = tuple(file.relative_to(folder).as_posix() for file in files)
    return Checkpoint(0, {}, str(folder), names, lambda _: folder)


def in_storage(store: Store, files: Sequence[File], folder: Path) -> Checkpoint:
    """Return a checkpoint whose files are downloaded into `folder`, each on its first use."""
    from relight.storage import transfer

    def fetch(names: Collection[str] | None) -> Path:
        wanted = (file for file in files if names is None or file.name in names)
        transfer.download(store, "", [f for f in wanted if not (folder / f.name).exists()], folder)
        return folder

    return Checkpoint(0, {}, store.url, tuple(file.name for file in files), fetch)
