"""Undoes a script's own save that a kill interrupted, so that the last complete one stays stored.

`working_copy` calls `undo` before it stores or restores files. `open_files` says which files the
killed trainers were writing.
"""

import os
from contextlib import suppress
from pathlib import Path

from relight import bounds
from relight.runtime.files.index import Index, Known, scan
from relight.runtime.files.open_files import Kills
from relight.storage import transfer

SLOWEST_BYTES_PER_S = 1 << 20
HEAD_BYTES = 4096


def longest_write_s(size_bytes: int) -> float:
    """Return how long a save of this size may take. A file that stays open longer is a log."""
    return bounds.OPEN_FILE_S + size_bytes / SLOWEST_BYTES_PER_S


def is_text_log(path: Path) -> bool:
    return b"\n" in (head := _head(path)) and b"\0" not in head


def undo(folder: Path, index: Index, kills: Kills) -> None:
    """Drop the half-written files from the copy and its index, so that a restore replaces them.

    Files that the same save had already replaced or deleted are dropped too. Otherwise new weights
    could be paired with an old optimizer state. A half-written file with no earlier version is
    renamed to `.NAME.unfinished`, so that the script does not load it.
    """
    folder, found = folder.resolve(), scan(folder)
    changed = {name: kills.open_files.get(str(folder / name)) for name in index.changed(found)}
    to_drop, closed, new = set[str](), set[str](), set[str]()
    for name, use in changed.items():
        size_bytes, old_bytes = found[name].size_bytes, index.complete_size(name)
        if old_bytes is None:
            if use == "streamed" and name not in index.known and b"\0" in _head(folder / name):
                new.add(name)
        elif use == "updated" or _has_only_grown(folder / name, index.known[name]):
            continue
        elif use is None:
            # If the open files could not be listed, a file that has shrunk may be half written.
            (to_drop if size_bytes < old_bytes and not kills.is_complete else closed).add(name)
        elif use == "streamed" or size_bytes != old_bytes:  # A mapped file keeps its size.
            to_drop.add(name)

    def is_part_of_the_last_save(name: str) -> bool:
        age_s = (max(found[each].mtime_ns for each in changed) - found[name].mtime_ns) / 1e9
        size_bytes = index.complete_size(name) or found[name].size_bytes
        return age_s < longest_write_s(size_bytes) and not is_text_log(folder / name)

    if any(map(is_part_of_the_last_save, to_drop | new)):
        to_drop |= closed | (index.known.keys() - found.keys())
    for path in (folder / name for name in new):
        path.replace(path.with_name(f".{path.name}.unfinished"))
    for name in to_drop:
        if name in found:
            (folder / name).unlink()
        del index.known[name]


def _head(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(HEAD_BYTES)
    return b""


def _has_only_grown(path: Path, known: Known) -> bool:
    """Whether the file still begins with all of its stored version."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        start = transfer.describe_file("start", file.fileno(), known.stamp.size_bytes)
        return start is not None and start.hash == known.hash
    return False
