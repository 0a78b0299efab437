"""The `Session`, which connects the public calls to whatever runs the training function."""

from __future__ import annotations

import io
import logging
import mmap
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from relight.errors import ControllerError
from relight.training.sampling import Sampling

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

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
    _in_memory: Callable[[Collection[str]], dict[str, memoryview]] = field(
        default=lambda names: {}, repr=False, compare=False
    )

    @property
    def path(self) -> Path:
        """A local folder with all of the files. The ranks on a node share it: only read it."""
        return self._fetch(None)

    def fetch(self, names: Collection[str]) -> Path:
        """The same folder, with at least these files in it."""
        return self._fetch(names)

    def mapped(self, *names: str) -> dict[str, memoryview]:
        """These files' contents, with no copy. A worker on this node may still hold them."""
        found = self._in_memory(names)
        if missing := [name for name in names if name not in found]:
            folder = self.fetch(missing)
            found |= {name: map_file(folder / name) for name in missing}
        return found


class Recovery(IntEnum):
    """What a failure is expected to be recovered from. In an attempt it only ever goes up."""

    STORAGE = 0
    """There is no `State`, or rescues are off."""
    PEER = 1
    MEMORY = 2
    """A peer may well not be enough, so snapshots in memory are taken more often."""
    INEXACT = 3
    """Storage again, since a resume from just any step would not be exact."""


class VoidSnapshot(Exception):
    """Training has changed the state while it was copied."""


class NotRescued(Exception):
    """A trainer's state cannot be saved exactly after a failure. The message says why."""


class Rescuer(Protocol):
    """Saves a `State` after a failure. It is called from another thread than the main one."""

    def leave_step(self) -> None:
        """The main thread has left its step early, so nothing should wait for that step's end."""

    def freeze(self) -> int | None:
        """Let no more updates begin, and give the last step that is done. Raises `NotRescued`."""

    def checksum(self) -> int | None:
        """Of the frozen replica, by which survivors are compared."""

    def files(self, records: Sequence[bytes | None]) -> tuple[dict[str, Writer], dict[str, Any]]:
        """That step's whole checkpoint, and its metrics, from each rank's record of it."""


class Session:
    """A worker with no checkpoints: how the calls act under plain `python` or torchrun.

    A trainer installs a subclass that talks to its worker. Arguments arrive here already checked.
    """

    context = Context()
    is_resuming = False
    """Whether a resumed loop has not finished a step yet, so that its variables may be unbound."""
    has_storage = True
    has_datasets = False
    has_trained = False
    """Whether a `State` has begun its loop."""
    repeats_code = False
    """Whether the code above an inner loop is running again, on weights of a later step."""
    data_sizes: frozenset[int] = frozenset()
    """The size of each `Sampler` that this rank has made."""
    steps_per_epoch = 0
    """The length of the longest epoch of those samplers, or 0 if there is none."""
    own_save_step = 0
    """The step of the last `relight.save` that the program made on this rank."""
    on_return: Callable[[], None] | None = None
    rescues = False
    """Whether a survivor's state is saved after a failure."""
    compares_replicas = False
    replicas_differed_at: Sequence[int] = ()
    """The steps at which earlier attempts were ended by a difference between DDP's replicas."""
    may_overlap = False
    """Whether the save that is due may be finished while the next step runs."""

    @cached_property
    def sampling(self) -> Sampling:
        return Sampling()

    def end(self) -> None:
        """The training function has returned. This calls `on_return`, and lets go of it."""
        on_return, self.on_return = self.on_return, None
        if on_return:
            on_return()

    def report(self, metrics: dict[str, Any], step: int) -> None:
        pass

    def save(
        self, files: Mapping[str, Writer], step: int, metrics: dict[str, Any], sharded: bool
    ) -> None:
        """Have the writers fill a snapshot. Never returns from the save that a stop asked for."""

    def snapshot(
        self, files: Mapping[str, Writer], step: int, upload: bool, cost_s: Callable[[], float]
    ) -> None:
        """Save every rank's part, from any thread. A writer may raise `VoidSnapshot`.

        Unless it is to `upload`, it stays in memory, and is left out if no buffer is free.
        """

    def is_snapshot_due(self) -> bool:
        """Whether to take one in memory, at the step that `should_save` was last given."""
        return False

    def expect_recovery(self, recovery: Recovery) -> None:
        pass

    def begin_step(self, step: int) -> None:
        """Say that this rank takes no more saves of earlier steps."""

    def end_epoch(self, step: int) -> None:
        """Called once the code below an epoch's inner loop has run, and its save is taken."""

    def offer_rescue(self, rescuer: Rescuer) -> None:
        pass

    def record_step(self, step: int, record: bytes) -> None:
        """Keep what a rescue of this step needs of this rank, where it outlives the trainer."""

    def before_update(self) -> None:
        """Called before an optimizer's step."""

    def cached(self, name: str, inputs: Mapping[str, Any], compute: Callable[[], T]) -> T:
        """The result of the named function for these inputs, which `compute` gives."""
        return compute()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks. Every rank calls this."""
        return [value] * self.context.world_size

    def waiting_for_peers(self) -> AbstractContextManager[None]:
        """Marks a wait within a save, which is no part of what the save costs."""
        return nullcontext()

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

    def note_problem(self, problem: str) -> None:
        """Record a reason why this attempt's resume is not exact."""

    @cached_property
    def changes(self) -> set[str]:
        """The messages that `changed_on_purpose` has been given."""
        return set()

    def note_change(self) -> None:
        """Record that this attempt trains with other settings than its checkpoint has."""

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
        _current = Session()
        _current.context = context = _from_torchrun()
        _current.has_storage = False
        who = "this is one worker with" if context.world_size == 1 else "these workers take"
        warn(f"not started by `relight run`, so {who} no checkpoints.")
    return _current


def warn(message: str) -> None:
    """Warn of something that all ranks see alike, once."""
    if current().context.rank == 0:
        logging.getLogger("relight").warning("relight: %s", message)


def not_exact(problem: str) -> None:
    """Warn that this attempt's resume is not exact, and put the reason into its verdict."""
    warn(problem)
    current().note_problem(problem)


def changed_on_purpose(message: str) -> None:
    """Warn, once, of a setting that the user has changed, so repeated losses may differ."""
    if message not in (session := current()).changes:
        session.changes.add(message)
        warn(message)
        session.note_change()


def map_file(path: Path) -> memoryview:
    """A file's contents, copy-on-write. The mapping ends when the last view does."""
    with path.open("rb") as file:
        is_empty = not path.stat().st_size
        return memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def rank_file(rank: int, name: str) -> str:
    """Where a checkpoint keeps a file that is one rank's own."""
    return f"ranks/{rank}/{name}"


def _from_torchrun() -> Context:
    """The place that torchrun's variables give this process, if it has them."""
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return Context()

    def number(name: str, default: int = 0) -> int:
        return int(os.environ.get(name, default))

    local_rank, torch = number("LOCAL_RANK"), sys.modules.get("torch")
    has_gpu = torch is not None and local_rank < torch.cuda.device_count()
    return Context(
        rank=number("RANK"),
        world_size=number("WORLD_SIZE"),
        local_rank=local_rank,
        local_world_size=number("LOCAL_WORLD_SIZE", 1),
        node_rank=number("GROUP_RANK"),
        attempt=number("TORCHELASTIC_RESTART_COUNT") + 1,
        device_name=f"cuda:{local_rank}" if has_gpu else "cpu",
    )
