"""How a job points at code: a function, a script, a module to run, or any other program."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

Kind = Literal["function", "script", "module", "program"]

_PREFIXES: dict[Kind, str] = {"module": "-m ", "program": "--no-python ", "script": "python "}


@dataclass(frozen=True, slots=True)
class Reference:
    """A parsed field that names code, such as `train.py:train` or `-m package.module`."""

    source: str
    """A path, a module's name, or the name of a program on the PATH."""
    kind: Kind
    function: str | None = None

    @classmethod
    def parse(cls, text: str) -> Reference:
        for kind, prefix in _PREFIXES.items():
            if text.startswith(prefix) and (source := text.removeprefix(prefix)):
                if kind == "module" and not all(
                    part and " " not in part for part in source.split(".")
                ):
                    raise ValueError(f"{source!r} is no module's name: put its arguments in args")
                return cls(source, kind)
        if text.endswith(".py"):
            return cls(text, "script")
        source, _, function = text.rpartition(":")
        if not (_is_dotted(function) and (source.endswith(".py") or _is_dotted(source))):
            raise ValueError(f"{text!r} is not FILE.py:FUNC, MODULE:FUNC or a script's FILE.py")
        return cls(source, "function", function)

    @property
    def file(self) -> Path | None:
        is_file = {
            "function": self.source.endswith(".py"),
            "script": True,
            "module": False,
            "program": "/" in self.source,
        }
        return Path(self.source) if is_file[self.kind] else None

    def with_path(self, change: Callable[[str], str]) -> Reference:
        return replace(self, source=change(self.source)) if self.file else self

    def anchored(self, base: Path) -> Reference:
        return self.with_path(lambda path: absolute(path, base))

    def __str__(self) -> str:
        if self.function:
            return f"{self.source}:{self.function}"
        needs_no_prefix = self.kind == "script" and self.source.endswith(".py")
        return self.source if needs_no_prefix else _PREFIXES[self.kind] + self.source


def absolute(path: str, base: Path) -> str:
    return os.path.abspath(base / os.path.expanduser(path))


def anchored_source(source: str, base: Path) -> str:
    """Return `start_from`, made absolute if it names a folder.

    A bare name that matches a run's own folder, which has a `log` in it, is kept as the run's id.
    """
    folder = base / source.partition("@")[0]
    is_folder = "/" in source or (os.path.isdir(folder) and not os.path.isdir(folder / "log"))
    is_model = source.endswith("@latest")
    return absolute(source, base) if is_folder and not is_model and "://" not in source else source


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))
