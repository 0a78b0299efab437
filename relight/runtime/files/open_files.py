"""Finds out which files a trainer was writing when it was killed.

The kernel closes a dead process's files before anybody can look at them, and a half-written file
then looks complete. So each trainer shares its file descriptor table with an idle child, which
outlives it. The reaper lists that table's files in the trainer's *note*. The note is a file that
the trainer keeps locked while it lives, and removes if it exits normally. `overwrites` uses the
notes to undo the unfinished writes.
"""

import atexit
import ctypes
import fcntl
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

NOTES = "open-files"
"""The folder of the notes. It lies beside a working copy."""
CLONE_FILES = 0x400
STACK_BYTES = 1 << 16

Use = Literal["updated", "replaced", "streamed"]
"""How an open file was being written. "updated" means appended to or changed in place. "replaced"
and "streamed" both mean written from the start. A streamed file is also write-only, so it cannot be
memory-mapped."""


class Kills(NamedTuple):
    """What the notes of a node's killed trainers say."""

    notes: list[Path]
    open_files: dict[str, Use]
    """The files that were open for writing, by their real paths."""
    is_complete: bool
    """False if a trainer's files could not be listed, as when its whole node went down."""
    has_survivors: bool


def watch(scratch: Path, *, is_program: bool) -> None:
    """Create this trainer's note and its idle child, if the trainer runs in a working copy."""
    if not (scratch / NOTES).is_dir():
        return
    # `exec` unshares the descriptor table, so the files of a program entrypoint cannot be listed.
    note = scratch / NOTES / f"{uuid.uuid4().hex}.{'program' if is_program else 'python'}"
    draft = scratch / note.name
    fcntl.flock(os.open(draft, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    draft.rename(note)
    libc, stack = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(STACK_BYTES)
    # The child only calls `pause`. It has no exit signal, so the user's `os.wait` never sees it.
    child = libc.clone(libc.pause, ctypes.byref(stack, STACK_BYTES), CLONE_FILES, None)
    if child < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.setpgid(child, child)
    atexit.register(_remove, note, os.getpid())


def _remove(note: Path, trainer: int) -> None:
    if os.getpid() == trainer:  # a forked child inherits the exit handlers
        note.unlink(missing_ok=True)


def record(code: int | None) -> None:
    """Write or remove the note of a trainer that has ended with `code`. The reaper calls this."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return  # There is no child, so spare the restart a scan of all processes.
    files = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.suspend()  # Otherwise it could open another file before it is killed.
            files += process.open_files()
    written = [file for file in files if file.mode != "r"]
    for note in {Path(file.path) for file in written if Path(file.path).parent.name == NOTES}:
        # A shell whose command was killed exits with 128 plus the signal's number.
        if code == 0 or (note.suffix == ".program" and code in range(128)):
            note.unlink(missing_ok=True)
        elif note.suffix == ".python":
            with suppress(OSError):  # An empty note is safe: it means "files unknown".
                note.write_text(json.dumps({file.path: _use_of(file) for file in written}))


def kills(scratch: Path) -> Kills:
    """Read the notes that killed trainers have left on this node."""
    notes, open_files, is_complete, has_survivors = [], dict[str, Use](), True, False
    for note in (scratch / NOTES).glob("*"):
        with suppress(FileNotFoundError), note.open("r+") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                is_alive = False
            except BlockingIOError:
                is_alive = has_survivors = True
            # A note is written before its lock is released, and so before any file is closed.
            if (text := file.read()) or (not is_alive and note.exists()):
                notes.append(note)
                try:
                    open_files |= json.loads(text)
                except ValueError:
                    is_complete = False
    return Kills(notes, open_files, is_complete, has_survivors)


def _use_of(file: Any) -> Use:
    """Classify an open file. A database uses `pwrite`, which leaves the file's position at 0."""
    with suppress(OSError):
        if not file.flags & os.O_APPEND and (file.position or not os.path.getsize(file.path)):
            return "streamed" if file.mode == "w" else "replaced"
    return "updated"
