"""Decides which entries of the working folder are neither sent to nodes nor stored.

These are whatever a `.gitignore` or `.relightignore` matches, the storage folder, Python
environments, and the names in NEVER_SENT.
"""

from __future__ import annotations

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
    """The ignore rules in force in one folder. As in git, the innermost and last match decides."""

    storage: Path
    tracked: frozenset[Path] = frozenset()
    """The paths that git tracks. No `.gitignore` applies to them."""
    files: tuple[tuple[Path, list[str], pathspec.GitIgnoreSpec], ...] = ()

    def inside(self, folder: Path) -> Rules:
        """Return these rules, extended by the ignore files in `folder`."""
        found = []
        for file in filter(Path.is_file, (folder / name for name in IGNORE_FILES)):
            lines = list(filter(None, file.read_text("utf-8-sig", "replace").splitlines()))
            found.append((file, lines, pathspec.GitIgnoreSpec.from_lines(lines)))
        return Rules(self.storage, self.tracked, (*self.files, *found))

    def keeps_back(self, path: Path) -> str | None:
        """Return a phrase that says why this entry is left out, or None if it is not."""
        is_folder = path.is_dir()
        if path.name in NEVER_SENT or path == self.storage:
            return f"{path.name} is never sent"
        if is_folder and any((path / mark).exists() for mark in ENVIRONMENT_MARKS):
            return f"{path.name} is a Python environment"
        for file, lines, spec in reversed(self.files):
            if file.name == ".gitignore" and path in self.tracked:
                continue
            match = spec.check_file(f"{path.relative_to(file.parent)}{'/' * is_folder}")
            if match.index is not None:
                return (
                    f"{file} has the rule `{lines[match.index].strip()}`" if match.include else None
                )
        return None
