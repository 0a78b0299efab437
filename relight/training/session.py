"""The seam between the public calls and whatever runs the training function."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from relight.schema.errors import ControllerError

if TYPE_CHECKING:
    import torch

Writer = Callable[[io.RawIOBase], object]
"""Writes one file of a checkpoint. The stream offers `write` and `tell`."""


@dataclass(frozen=True, slots=True)
class Context:
    """Where this trainer stands in its group."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    node_rank: int = 0
    node_id: str = "local"
    attempt: int = 1
    run_id: str = "local"
    name: str = "local"
    device_name: str = "cpu"

    @property
    def device(self) -> torch.device:
        import torch

        return torch.device(self.device_name)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A committed checkpoint. Its files are fetched and checked on first use."""

    step: int
    metrics: dict[str, Any]
    url: str
    files: tuple[str, ...]
    """The names of its files. Empty if it was saved as a URL."""
    _fetch: Callable[[Collection[str] | None], Path] = field(repr=False, compare=False)

    @property
    def path(self) -> Path:
        """A local folder with all of the files. The ranks on a node share it: only read it."""
        return self._fetch(None)

    def fetch(self, names: Collection[str]) -> Path:
        """The same folder, with at least these files in it."""
        return self._fetch(names)


class Session:
    """One worker with no checkpoints: how the calls act under plain `python`.

    A trainer installs a subclass that talks to its slot. Arguments arrive here already checked.
    """

    context = Context()

    def report(self, metrics: dict[str, Any], step: int) -> None:
        pass

    def save(
        self, files: Mapping[str, Writer], step: int, metrics: dict[str, Any], sharded: bool
    ) -> None:
        """Have the writers fill a snapshot. Never returns from the save that a stop asked for."""

    def save_url(self, url: str, step: int, metrics: dict[str, Any]) -> None:
        pass

    def restore(self) -> Checkpoint | None:
        return None

    def baseline(self) -> Checkpoint | None:
        return None

    def should_save(self, step: int) -> bool:
        return False

    def expect(self, total_steps: int) -> None:
        """Say at which step training will end, for progress bars."""

    def heartbeat(self) -> None:
        pass

    def dataset(self, name: str) -> Any:
        self.mistake(f"dataset({name!r}) needs a job with `datasets`: start it with `relight run`.")

    def mistake(self, message: str) -> NoReturn:
        """End the attempt with a `ControllerError`, even if the caller catches it."""
        raise ControllerError(message)


_current: Session | None = None


def install(session: Session | None) -> None:
    global _current
    _current = session


def current() -> Session:
    global _current
    if _current is None:
        logging.getLogger("relight").warning(
            "relight: not started by `relight run`, so this is one worker with no checkpoints."
        )
        _current = Session()
    return _current
