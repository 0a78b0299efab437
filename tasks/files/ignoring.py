"""Which entries of the working folder are neither sent to nodes nor stored."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pathspec

IGNORE_FILES = (".gitignore", ".relightignore")
TRIALS = "relight-trials"
"""The folder in which local trials have their working folders."""
NEVER_SENT = (".git", "__pycache__", TRIALS)
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True, slots=True)
class Rules:
    """The rules that hold in one folder. As in git, the innermost and last that matches decides."""

    storage: Path
    files: tuple[tuple[Path, list[str], pathspec.GitIgnoreSpec], ...] = ()

    def inside(self, folder: Path) -> Rules:
        found = []
        for file in filter(Path.is_file, (folder / name for name in IGNORE_FILES)):
            lines = list(filter(None, file.read_text("utf-8-sig", "replace").splitlines()))
            found.append((file, lines, pathspec.GitIgnoreSpec.from_lines(lines)))
        return Rules(self.storage, (*self.files, *found))

    def keeps_back(self, path: Path) -> str | None:
        """The reason, as a phrase, if this entry of the folder is left out."""
        is_folder = path.is_dir()
        if path.name in NEVER_SENT or path == self.storage:
            return f"{path.name} is never sent"
        if is_folder and any((path / mark).exists() for mark in ENVIRONMENT_MARKS):
            return f"{path.name} is a Python environment"
        for file, lines, spec in reversed(self.files):
            match = spec.check_file(f"{path.relative_to(file.parent)}{'/' * is_folder}")
            if match.index is not None:
                return (
                    f"{file} has the rule `{lines[match.index].strip()}`" if match.include else None
                )
        return None


def stored_of(paths: Iterable[Path], root: Path, storage: Path) -> list[Path]:
    """Less what the repository around the working folder ignores. Nodes are sent those too."""
    top = next((each for each in (root, *root.parents) if (each / ".git").exists()), root)

    @functools.cache
    def rules_in(folder: Path) -> Rules:
        return (Rules(storage) if folder == top else rules_in(folder.parent)).inside(folder)

    if top == root or rules_in(root.parent).keeps_back(root):  # it is no part of that repository
        return sorted(paths)
    return sorted(path for path in paths if not rules_in(path.parent).keeps_back(path))
