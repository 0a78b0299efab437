"""`FILE:FUNC`, `MODULE:FUNC` or a script: how a job points at code."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Reference:
    source: str
    """A path that ends in `.py`, or a module's name."""
    function: str | None
    """None for a script."""

    @classmethod
    def parse(cls, text: str) -> Reference:
        if text.endswith(".py"):
            return cls(text, None)
        source, _, function = text.rpartition(":")
        if not (_is_dotted(function) and (source.endswith(".py") or _is_dotted(source))):
            raise ValueError(f"{text!r} is not FILE.py:FUNC, MODULE:FUNC or a script's FILE.py")
        return cls(source, function)

    @property
    def file(self) -> Path | None:
        return Path(self.source) if self.source.endswith(".py") else None

    def anchored(self, base: Path) -> Reference:
        return replace(self, source=absolute(self.source, base)) if self.file else self

    def __str__(self) -> str:
        return f"{self.source}:{self.function}" if self.function else self.source


def absolute(path: str, base: Path) -> str:
    return os.path.abspath(base / os.path.expanduser(path))


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))
