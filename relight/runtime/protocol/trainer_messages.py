"""What a trainer and its worker say to each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from relight.run.data import Metrics
from relight.runtime.protocol.messages import Extents, Launch
from relight.training.session import Recovery


@dataclass(frozen=True, slots=True)
class Start:
    """The one message that a waiting trainer gets unasked."""

    launch: Launch
    entrypoint: str
    args: list[str]
    config: Metrics
    working_dir: str
    snapshot: Path
    """Of the Python sources."""
    cache: Path
    """The node's folder for the results of `cached`."""
    rescues: bool
    compares_replicas: bool
    backend: str
    stall_timeout_s: float | None


class Report(NamedTuple):
    step: int
    metrics: Metrics


class Problem(NamedTuple):
    """A reason why this attempt's resume is not exact."""

    text: str


class Boundary(NamedTuple):
    """Answered with an `Action`."""

    step: int


class Begun(NamedTuple):
    step: int
    is_urgent: bool = False
    """Whether the controller should hear of it at once."""


class Gather(NamedTuple):
    """Answered with every rank's value."""

    value: bytes
    dataset: str | None = None


class Reserve(NamedTuple):
    """Answered with `Reserved`."""

    waits: bool


class Reserved(NamedTuple):
    """The buffer's descriptor follows."""

    buffer: int | None
    """None if none is free."""


class Copy(NamedTuple):
    """Files that the trainer has written into a reserved buffer."""

    buffer: int
    extents: Extents
    stall_s: float
    """How long the copy held up training."""


class SaveCopied(NamedTuple):
    """This rank's part of a save is in a buffer, and is to be stored."""

    step: int
    copy: Copy
    metrics: Metrics
    sharded: bool
    waited_s: float = 0
    """How long the trainer waited for the buffer."""


class SaveVoided(NamedTuple):
    """Training changed the state while it was copied, so this rank has no part in the save."""

    step: int


class UrlSaved(NamedTuple):
    """The program has stored a checkpoint by itself."""

    step: int
    url: str
    metrics: Metrics


class SnapshotCopied(NamedTuple):
    """This rank's part of a snapshot is in a buffer, and is to stay in memory."""

    step: int
    copy: Copy


class SnapshotSkipped(NamedTuple):
    """No buffer was free for a snapshot, or training changed the state while it was copied."""

    step: int
    stall_s: float = 0


SaveResult = SaveCopied | SaveVoided | UrlSaved | SnapshotCopied | SnapshotSkipped


class Unreserve(NamedTuple):
    """Gives back a buffer that holds nothing of use."""

    buffer: int


class Fetch(NamedTuple):
    """Answered with a local folder. If that cannot be had, the attempt ends instead."""

    which: Literal["restore", "baseline"]
    names: list[str] | None


class Parked(NamedTuple):
    pass


class Exiting(NamedTuple):
    """The user's code is over, and its exit handlers are about to run."""

    code: int


class Alive(NamedTuple):
    entry_name: str | None = None
    total_steps: int | None = None
    recovery: Recovery | None = None


class OwnTime(NamedTuple):
    step_s: float


class Collectives(NamedTuple):
    begun: dict[str, int]


class KeepCached(NamedTuple):
    """Answered once the worker holds the trainer's file open, and the link leads to it."""

    file: str
    link: Path


class StepRecord(NamedTuple):
    step: int
    data: bytes


class Freeze(NamedTuple):
    """This and all below go over the channel for rescues. Answered with `Frozen` or `Refused`."""


class Frozen(NamedTuple):
    step: int | None
    checksum: int | None


class Rescue(NamedTuple):
    """Answered with `Accepted` or `Refused`."""

    records: tuple[bytes | None, ...]


class Accepted(NamedTuple):
    """The trainer can write the checkpoint from those records."""


class Fill(NamedTuple):
    """The buffer's descriptor follows. Answered with `RescueCopied` or `Refused`."""

    buffer: int


class RescueCopied(NamedTuple):
    """The whole checkpoint, with every rank's files, is in the buffer."""

    step: int
    copy: Copy
    metrics: Metrics


class Refused(NamedTuple):
    why: str
