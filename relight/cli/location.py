"""The storage that a command works on, and the flags that name it in a suggested command."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relight.job.credentials import withheld
from relight.job.model import Job, default_storage, load_job
from relight.storage.store import Store, opened


@dataclass(frozen=True, slots=True)
class Location:
    url: str
    options: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, job: Job) -> Location:
        return cls(job.storage, job.storage_options)

    @classmethod
    def from_overrides(cls, overrides: Sequence[str]) -> Location:
        """Parse the overrides as a job's, so that every command reads a storage as `run` does."""
        return cls.of(load_job("any.py", overrides))

    def open(self) -> Store:
        return opened(self.url, self.options)

    def command(self, *words: str) -> str:
        """Return a `relight` command for this storage, quoted for a shell, without credentials."""
        usual = default_storage()
        flags = [] if self.url in (usual, str(Path(usual).absolute())) else ["--storage", self.url]
        for key, value in withheld(self.options).items():
            written = value if isinstance(value, str) else json.dumps(value)
            flags += ["--storage-option", f"{key}={written}"]
        return shlex.join(["relight", *words, *flags])
