"""Adds a hint to a trainer's "file not found" error: where the file is, and how to reach it.

The file may have been left out of what the nodes were sent, or lie outside the working folder.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from relight.errors import Error
from relight.job.model import Job
from relight.runtime.files.scratch import PREFIX
from relight.runtime.files.working_copy import WORKING_DIR

_NOT_FOUND = re.compile(
    r"no such file|not (be )?found|(n't|not) (find|exist|load)|no module named|cannot import"
    r"|not a local folder|unable to (open|find)",
    re.IGNORECASE,
)
_NODES_COPY = re.compile(rf"^.*/{PREFIX}[^/]*/{WORKING_DIR}/")
LEVELS_UP = 3
MAX_NAMES = 50


def explained(error: Error, job: Job, kept_back: Mapping[Path, str]) -> Error:
    """Return the error, with a hint appended if it is about a file that exists elsewhere.

    Each library words such an error differently, so everything in it that looks like a path is
    tried.
    """
    is_missing = "FileNotFoundError" in error.bases or _NOT_FOUND.search(error.message)
    if error.kind not in ("exception", "final") or not is_missing:
        return error
    folder = Path(job.working_dir or "")
    for name in list(_names(error))[:MAX_NAMES]:
        if hint := _not_sent(folder, name, kept_back) or _elsewhere(folder, name):
            return replace(error, message=f"{error.message.rstrip('. ')}. {hint}")
    return error


def _names(error: Error) -> Iterator[str]:
    quoted = [found[2] for found in re.finditer(r"""(?<!\w)(['"])(.+?)\1""", error.message)]
    if "ImportError" in error.bases:
        for module in quoted:
            yield from (module.replace(".", "/") + suffix for suffix in (".py", ""))
    bare = (word.rstrip(".,:)") for word in error.message.split())
    for name in (*quoted, *(word for word in bare if "/" in word or "." in word)):
        if not os.path.isabs(name := _NODES_COPY.sub("", name)):
            yield name


def _not_sent(folder: Path, name: str, kept_back: Mapping[Path, str]) -> str | None:
    if not kept_back:
        return None
    path = Path(os.path.normpath(folder / name))
    # If the file does not exist here either, the trainer may have been creating it, and then only
    # its folder was missing.
    needed = path if os.path.exists(path) else path.parent
    culprit = next((each for each in (needed, *needed.parents) if each in kept_back), None)
    if not (culprit and os.path.exists(needed)):
        return None
    shown = culprit.relative_to(folder)
    return (
        f"{shown} was not sent to the cluster's nodes, as {kept_back[culprit]}. Put it on a disk "
        f"that every node has, or if it is ignored, add the line `!{shown}` to .relightignore."
    )


def _elsewhere(folder: Path, name: str) -> str | None:
    if os.path.exists(folder / name):
        return None
    for other in (Path.cwd(), *folder.parents[:LEVELS_UP]):
        if os.path.exists(other / name):
            return (
                f"It is at {os.path.normpath(other / name)}, but trainers run in the job's "
                f"working_dir, {folder}. Set working_dir to {other}, or use `relight launch` there."
            )
    return None
