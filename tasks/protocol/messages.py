"""What the controller and a worker say to each other. Commands never wait: answers are news."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from relight.schema.attempt import Pace, RescuedFrom
from relight.schema.data import Metrics
from relight.schema.errors import Error, clip
from relight.schema.events import Line, Point
from relight.schema.gate import conceal, conceal_within
from relight.schema.job.model import Job
from relight.schema.run import File
from relight.training.session import Context, Recovery


@dataclass(frozen=True, slots=True)
class Holder:
    """A worker's buffer with files of a save in it, which it holds until it is filled again."""

    node_id: str
    path: str
    """For processes on that node."""
    address: tuple[str, int]
    """For other nodes."""
    stamp: bytes = field(repr=False)
    """Is new with each filling. Only who knows it can read the buffer from another node."""
    extents: dict[str, tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Source:
    """A checkpoint that trainers may fetch."""

    step: int
    metrics: Metrics
    url: str
    folder: str | None
    """Relative to the job's storage. None if it was saved as a URL."""
    files: tuple[File, ...]
    holders: tuple[Holder, ...] = ()
    is_stored: bool = True
    """If not, `UploadEnded` follows."""


@dataclass(frozen=True, slots=True)
class CodeBundle:
    """The job's code. Paths start from the working folder."""

    sources: dict[str, bytes]
    """The Python files, as they were when the controller started."""
    archive: bytes | None = None
    """The whole folder as a zip, or None to use it where it is."""
    links: dict[str, str] = field(default_factory=dict)
    """Its links to folders, with their targets."""
    origin: str | None = None
    """The job's own working folder, from which a package in editable mode is still imported."""
    folder: str | None = None
    """A local trial's own working folder, which its trainers use in place of the job's."""


@dataclass(frozen=True, slots=True)
class Prepare:
    """The first command: all that holds for a run. Another comes with a sweep's next trial."""

    job: Job
    run_id: str
    term: int
    token: str
    """Names the scratch folder that this controller's workers on one node share."""
    env: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    code: CodeBundle = field(repr=False)


@dataclass(frozen=True, slots=True)
class Listen:
    """Open a new rendezvous store for the next attempt. `Listening` repeats the serial."""

    serial: int


DatasetsFactory = Callable[..., Any]
"""Makes a rank's `trainer.session.Datasets`. It comes from the cluster, which alone knows Ray."""


@dataclass(frozen=True, slots=True)
class Launch:
    context: Context
    env: dict[str, str]
    restore: Source | None
    baseline: Source | None
    datasets: DatasetsFactory | None
    is_evaluation: bool = False
    """Whether the entry point is to score `restore`, and what it returns to be reported."""
    config: dict[str, Any] | None = None
    """In place of the job's."""
    starts_cold: bool = False
    """Whether a warm start has failed in this run, so that no worker may try another."""
    may_be_the_last: bool = False
    """The script would not be started again after a failed warm start, so it starts cold."""


@dataclass(frozen=True, slots=True)
class Hold:
    """Hold the trainer at its next step boundary, until `Release`."""


@dataclass(frozen=True, slots=True)
class Release:
    """Save at this step, and then stop or go on."""

    step: int
    stop: bool
    upload: bool = True
    """If not, it is a snapshot that stays in the worker's memory. Answered with `Snapshotted`."""


@dataclass(frozen=True, slots=True)
class Gathered:
    """The answer to `Gathering`: every rank's value."""

    values: tuple[bytes, ...]


@dataclass(frozen=True, slots=True)
class Freeze:
    """A rank has failed: let the trainer begin no more updates. Answered with `Frozen`."""


@dataclass(frozen=True, slots=True)
class Rescue:
    """Have the frozen trainer save all ranks' state. Answered with an `Offer` or `NotRescued`."""

    records: tuple[bytes | None, ...]
    """Each rank's, of the step at which that trainer is frozen."""


@dataclass(frozen=True, slots=True)
class OfferSnapshot:
    """Make a save of a snapshot in memory. Answered with an `Offer` or `NotRescued`."""

    step: int


@dataclass(frozen=True, slots=True)
class Upload:
    serial: int
    folder: str
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class UploadEnded:
    """Storage now has all that it will ever get of the attempt's restore point."""


Variables = dict[str, str | None]
"""Environment variables. None stands for one that is not set."""


@dataclass(frozen=True, slots=True)
class Imports:
    """The libraries that a trainer turned out to import. It is news, and a command for spares."""

    modules: dict[str, Variables] = field(repr=False)
    """Each with the variables that the program had changed by the time of its import."""
    sets_variables: bool = False
    """Whether the user's code sets variables anywhere, which another config may do differently."""


@dataclass(frozen=True, slots=True)
class Hurry:
    """The stop has a deadline: its save goes before those that wait for storage."""


@dataclass(frozen=True, slots=True)
class StoreOutputs:
    """Store what the trainers, which are all gone, wrote in the node's working copy."""


@dataclass(frozen=True, slots=True)
class Abandon:
    """Give up every save that is not uploaded yet."""


@dataclass(frozen=True, slots=True)
class Stop:
    grace_s: float = 0
    """If above 0, the trainer gets SIGTERM and this long before it is killed."""


@dataclass(frozen=True, slots=True)
class DumpStack:
    wake: bool
    """Continue a trainer that a signal has stopped, so that it can answer."""


@dataclass(frozen=True, slots=True)
class Close:
    pass


Command = (
    Prepare
    | Listen
    | Launch
    | Hold
    | Release
    | Gathered
    | Freeze
    | Rescue
    | OfferSnapshot
    | Upload
    | UploadEnded
    | Imports
    | Hurry
    | StoreOutputs
    | Abandon
    | Stop
    | DumpStack
    | Close
)


@dataclass(frozen=True, slots=True)
class Ready:
    gpus: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Listening:
    host: str
    port: int
    serial: int


@dataclass(frozen=True, slots=True)
class Status:
    """How the trainer is doing. Every batch of news starts with one."""

    attempt: int = 0
    pace: Pace | None = None
    quiet_s: float = 0
    """Time since its last sign of life, or since its launch."""
    called: bool = False
    uses_barrier: bool = False
    """Whether it calls `should_save`."""
    recovery: Recovery = Recovery.STORAGE
    begun_step: int = 0
    """The step that its `State` has begun."""
    sharded_step: int = -1
    """The step of its last sharded save."""
    own_step_s: float | None = None
    """Recent time a step, less the time spent waiting for peers."""
    collectives: dict[str, int] | None = None
    """How many it has begun in each of its process groups, as of a second ago."""
    total_steps: int | None = None
    entry_name: str | None = None


@dataclass(frozen=True, slots=True)
class Output:
    lines: list[Line]
    points: list[Point]


@dataclass(frozen=True, slots=True)
class NotExact:
    """The trainer has found a reason why this attempt's resume is not exact."""

    attempt: int
    problem: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "problem", clip(conceal(self.problem), 1_000))


@dataclass(frozen=True, slots=True)
class Held:
    passed: int | None


@dataclass(frozen=True, slots=True)
class Gathering:
    """The trainer waits for a value from every rank, and this is its own."""

    step: int
    """The last that it has begun."""
    value: bytes
    dataset: str | None = None
    """The split dataset that it is about to read. If None, it is about to save."""


@dataclass(frozen=True, slots=True)
class Stopping:
    """The trainer has been told to take the stop's save. If parked, it does nothing more."""

    parked: bool


@dataclass(frozen=True, slots=True)
class Frozen:
    records: dict[int, bytes]
    """Of the trainer's last steps, even if it is dead."""
    step: int | None
    """The step whose state it still holds, if it does."""
    refusal: str | None = None
    snapshots: frozenset[int] = frozenset()
    """The steps of those that the worker holds."""
    checksum: int | None = None
    """Of its replica at `step`, if another survivor may have one to compare."""


@dataclass(frozen=True, slots=True)
class NotRescued:
    why: str


@dataclass(frozen=True, slots=True)
class Offer:
    """A snapshot is in the worker's memory, hashed."""

    serial: int
    step: int
    repeat: int
    """How many saves of this kind the rank had made at this step before."""
    sharded: bool
    url: str | None
    files: tuple[File, ...]
    metrics: Metrics
    stall_s: float
    """What the save itself cost, without its waits for a buffer or for other ranks."""
    for_stop: bool
    rescued_from: RescuedFrom | None = None
    holder: Holder | None = None
    is_void: bool = False
    """The rank has no part after all, as training changed its state during the copy."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "metrics", conceal_within(self.metrics))


@dataclass(frozen=True, slots=True)
class Snapshotted:
    cost_s: float | None
    """None if the rank had no free buffer, or its copy was void."""


@dataclass(frozen=True, slots=True)
class Uploaded:
    serial: int
    cost_s: float = 0
    """The processor time that it took from training."""


@dataclass(frozen=True, slots=True)
class Displaced:
    """A queued upload has given its buffer to a newer save, in a hurry."""

    serial: int


@dataclass(frozen=True, slots=True)
class OutputsStored:
    left: str | None = None
    """Which files stay on the node, as they are past the job's limit."""
    unstored: str | None = None
    """Where files stay that storage did not take."""


@dataclass(frozen=True, slots=True)
class Abandoned:
    """No upload is in flight any more."""


@dataclass(frozen=True, slots=True)
class Failed:
    error: Error


@dataclass(frozen=True, slots=True)
class Returned:
    """The trainer ended well, and its saves have been offered and its files stored."""


@dataclass(frozen=True, slots=True)
class Stopped:
    """The trainer's processes are gone, and all that it said and saved has been passed on."""


@dataclass(frozen=True, slots=True)
class Stack:
    text: str
    frozen: bool
    """A signal had stopped the process."""


@dataclass(frozen=True, slots=True)
class Notice:
    within_s: float
    """How soon the node goes. A time would be read on another machine's clock."""
    source: str


@dataclass(frozen=True, slots=True)
class NoticesUnreadable:
    why: str


@dataclass(frozen=True, slots=True)
class Lost:
    """The worker is of no more use. If it is dead or silent, its handle says so for it."""

    reason: str


News = (
    Ready
    | Listening
    | Status
    | Output
    | NotExact
    | Held
    | Gathering
    | Stopping
    | Frozen
    | NotRescued
    | Offer
    | Snapshotted
    | Imports
    | Uploaded
    | Displaced
    | OutputsStored
    | Abandoned
    | Failed
    | Returned
    | Stopped
    | Stack
    | Notice
    | NoticesUnreadable
    | Lost
)
