"""The calls that a training function makes, such as `relight.report` and `relight.save`.

Each call checks its arguments and passes them to the current `Session`, which does the work.
"""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from relight.training.cuda import Readback
from relight.training.metrics import plain_metrics, plain_step
from relight.training.pieces import copy_file, verbatim
from relight.training.session import Checkpoint, Context, Writer, current

MAX_FILES = 100_000


def context() -> Context:
    """Return this trainer's rank, device, attempt and run."""
    return current().context


def report(metrics: Mapping[str, Any], *, step: int) -> None:
    """Record metrics, from any rank at any time. This never waits, not even for the GPU."""
    session, readback = current(), Readback()
    values, step = checked(metrics, step, readback)
    if session.repeats_code:
        return  # An earlier attempt has reported these metrics, and with the right weights.
    if readback.has_begun:
        readback.then(lambda: session.report(plain_metrics(values), step))
    else:
        session.report(values, step)


def save(
    path: str | os.PathLike[str] | None,
    *,
    step: int,
    metrics: Mapping[str, Any] | None = None,
    sharded: bool = False,
) -> None:
    """Save a folder as the checkpoint of `step`, and return once the caller may change it.

    Rank 0 calls this. With `sharded=True` every rank does, and their folders are merged. A rank
    that has nothing to add then passes None. If `path` is a URL, only the URL is recorded: the
    caller has put the files there, and remains responsible for them.
    """
    session = current()
    metrics, step = checked({} if metrics is None else metrics, step)
    session.own_save_step = step
    if isinstance(path, str) and "://" in path:
        session.save_url(path, step, metrics)
        return
    if not sharded and session.context.rank != 0:
        session.mistake(
            f"rank {session.context.rank} saved a whole checkpoint at step {step}. "
            "Call save on rank 0 alone, or on every rank with sharded=True."
        )
    if path is None and sharded:
        session.save({}, step, metrics, sharded)
        return
    if not isinstance(path, str | os.PathLike) or not os.path.isdir(path):
        session.mistake(f"save needs a folder or a URL, and {str(path)!r:.200} is neither.")
    session.save(verbatim(files_in(Path(path))), step, metrics, sharded)


def restore() -> Checkpoint | None:
    """Return the newest good checkpoint, the same on every rank, or None at the start of a run."""
    return current().restore()


def baseline() -> Checkpoint | None:
    """Return the promoted model that this run must beat, or None if there is none yet."""
    return current().baseline()


def should_save(step: int) -> bool:
    """Return whether to save now. Every rank calls this after each step, and all ranks agree."""
    return current().should_save(checked({}, step)[1])


def heartbeat() -> None:
    """Report that the trainer is still working, so that a long quiet stretch is not a stall."""
    current().heartbeat()


def dataset(name: str) -> Any:
    """Return this rank's Ray Data iterator over one of the job's `datasets`."""
    return current().dataset(name)


def checked(
    metrics: object, step: object, readback: Readback | None = None
) -> tuple[dict[str, Any], int]:
    """Return the metrics and the step as plain values, or end the attempt if they are invalid."""
    try:
        return plain_metrics(metrics, readback), plain_step(step)
    except ValueError as problem:
        message = str(problem)
    return current().mistake(message)


def files_in(folder: Path) -> dict[str, Writer]:
    """Return a writer for each file under the folder, keyed by the file's relative path."""
    session = current()
    files: dict[str, Writer] = {}
    for file in _walk(folder):
        name = file.relative_to(folder).as_posix()
        if not file.is_file() or not name.isprintable():
            session.mistake(f"{str(file)!r} is not a plain file with a printable name: remove it.")
        files[name] = functools.partial(copy_file, file)
        if len(files) > MAX_FILES:
            session.mistake(f"{folder} holds over {MAX_FILES} files: pack them into fewer.")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    # Unlike os.walk and rglob, this raises on a folder that it cannot read, and follows links.
    for entry in sorted(folder.iterdir()):
        if entry.is_dir():
            yield from _walk(entry)
        else:
            yield entry
