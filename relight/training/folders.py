"""Saves a checkpoint folder that another library has written.

`durable` and the integrations use this in place of `relight.save`, because their libraries decide
which ranks write which files, and several ranks may write to one folder.
"""

import functools
import shutil
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from relight.training.calls import checked, files_in
from relight.training.pieces import copy_open_file, verbatim
from relight.training.session import Writer, current

T = TypeVar("T")


def save_folders(
    folder: Path | None,
    *,
    step: int,
    metrics: Mapping[str, Any],
    remove: bool = False,
    is_users_own: bool = False,
    more: Mapping[str, Writer] | None = None,
) -> None:
    """Save the ranks' folders as one checkpoint, unless no rank has any. Every rank calls this.

    Ranks may share a folder. If several ranks have a file of the same name, the lowest rank's is
    saved, so the copies need not be equal. With `remove`, the folder is deleted. `more` adds to
    this rank's files, or replaces some of them. Files that the user's own code has written are
    stored as they are, and share no pieces with other checkpoints.
    """
    session = current()
    metrics, step = checked(metrics, step)
    rank, more = session.context.rank, dict(more or {})
    if session.context.world_size > 1 and not has_process_group():
        files = files_in(folder) if folder and rank == 0 else {}
        sharded = False
    elif any(gathered(folder is not None)):  # also waits until every rank has written its files
        files = files_in(folder) if folder and folder.exists() else {}
        taken = {name for names in gathered([*files, *more])[:rank] for name in names}
        files = {name: writer for name, writer in files.items() if name not in taken}
        sharded = True
    else:
        return
    with ExitStack() as stack:
        if remove:
            # Open the files and delete the folder before the save, because a save that stops the
            # attempt never returns.
            files = _opened(folder, files, stack) if folder else {}
            if sharded:
                gathered(None)
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
        if sharded or files:
            files |= more
            session.save(verbatim(files) if is_users_own else files, step, metrics, sharded)


def gathered(value: T) -> list[T]:
    """Return every rank's value, in rank order. Every rank calls this."""
    world_size = current().context.world_size
    if world_size == 1:
        return [value]
    if not has_process_group():
        current().mistake("this call needs torch's process group: leave out `backend: none`.")
    values = [value] * world_size
    sys.modules["torch.distributed"].all_gather_object(values, value)
    return values


def has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_initialized()


def _opened(folder: Path, names: Iterable[str], stack: ExitStack) -> dict[str, Writer]:
    streams = {name: stack.enter_context((folder / name).open("rb")) for name in names}
    return {name: functools.partial(copy_open_file, file) for name, file in streams.items()}
