"""What goes into an attempt's state machine, and the commands that come out.

Times are seconds on the controller's monotonic clock.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from relight.errors import Error
from relight.run.attempt import Progress
from relight.run.model import Commit, Run
from relight.runtime.protocol import messages as m


@dataclass(frozen=True, slots=True)
class Tick:
    """Time has passed. One follows each batch of other events."""


@dataclass(frozen=True, slots=True)
class WorkerNews:
    worker: str
    """Its id. It may have no rank, and still upload a save of an earlier attempt."""
    news: Sequence[m.News]


@dataclass(frozen=True, slots=True)
class NewWorkerFailed:
    """The worker has no rank yet."""

    error: Error


@dataclass(frozen=True, slots=True)
class Connected:
    is_anew: bool = False
    """Whether the workers of earlier attempts are gone."""


@dataclass(frozen=True, slots=True)
class Disconnected:
    """There is no connection to the cluster, and so there are no workers."""


@dataclass(frozen=True, slots=True)
class Placed:
    """Every rank has a worker that is ready. These are their ids, nodes and host names."""

    workers: Sequence[str]
    nodes: Sequence[str]
    hosts: Sequence[str]


@dataclass(frozen=True, slots=True)
class Unplaced:
    waiting_for: str
    lacks_room: bool


@dataclass(frozen=True, slots=True)
class DatasetsSplit:
    error: Error | None = None


@dataclass(frozen=True, slots=True)
class Launched:
    run: Run
    """With this attempt in it."""


@dataclass(frozen=True, slots=True)
class Grown:
    """The workers for a larger group are ready."""

    size: int


@dataclass(frozen=True, slots=True)
class Stacks:
    by_rank: Mapping[int, m.Stack]
    is_stall: bool


@dataclass(frozen=True, slots=True)
class CommitWritten:
    pass


@dataclass(frozen=True, slots=True)
class CleanedUp:
    saved_step: int
    """The step that the run would now go on from."""


@dataclass(frozen=True, slots=True)
class CallbackFailed:
    error: Error


@dataclass(frozen=True, slots=True)
class RunEnding:
    """No trainer will start any more."""


@dataclass(frozen=True, slots=True)
class CancelRequested:
    """This and the next two are repeated for as long as they hold."""

    reason: str
    at: float


@dataclass(frozen=True, slots=True)
class NodeWarned:
    node: str
    source: str
    deadline: float


@dataclass(frozen=True, slots=True)
class ClusterDown:
    reason: str


Event = (
    Tick
    | WorkerNews
    | NewWorkerFailed
    | Connected
    | Disconnected
    | Placed
    | Unplaced
    | DatasetsSplit
    | Launched
    | Grown
    | Stacks
    | CommitWritten
    | CleanedUp
    | CallbackFailed
    | RunEnding
    | CancelRequested
    | NodeWarned
    | ClusterDown
)


@dataclass(frozen=True, slots=True)
class Send:
    message: m.Command
    rank: int | None = None
    """None for every rank."""


@dataclass(frozen=True, slots=True)
class Connect:
    """Join the cluster, unless that is done. Answered with `Connected`."""


@dataclass(frozen=True, slots=True)
class Place:
    """Get the largest group that fits. Answered with `Placed` or `Unplaced`."""

    keep: frozenset[str]
    """The workers that are uploading, and must not be let go."""


@dataclass(frozen=True, slots=True)
class SplitDatasets:
    """Answered with `DatasetsSplit`, once the job's dataset functions have returned."""


@dataclass(frozen=True, slots=True)
class ShutDownDatasets:
    pass


@dataclass(frozen=True, slots=True)
class Launch:
    """Record the attempt's start, and start its trainers. Answered with `Launched`."""

    rendezvous: m.Listening | None
    """None to start none, as the attempt has failed already."""


@dataclass(frozen=True, slots=True)
class Grow:
    """Look for room for a larger group, and for spares. Answered with `Grown`, if one is ready."""

    keep: frozenset[str]


@dataclass(frozen=True, slots=True)
class DumpStacks:
    """Answered with `Stacks`."""

    is_stall: bool


@dataclass(frozen=True, slots=True)
class SuspectWorkers:
    """A worker is probably gone, so a shorter silence will prove it."""


@dataclass(frozen=True, slots=True)
class KillWorker:
    rank: int
    reason: str


@dataclass(frozen=True, slots=True)
class ProbeCluster:
    """Answered with `ClusterDown`, if it is."""


@dataclass(frozen=True, slots=True)
class WriteCommit:
    """Answered with `CommitWritten`, once storage has the record."""

    commit: Commit
    progress: Progress


@dataclass(frozen=True, slots=True)
class CleanUp:
    """Answered with `CleanedUp`."""

    retire_from: int | None
    """The attempt's checkpoints from this step on are not to be trusted."""
    sweep_but: frozenset[str] | None
    """If storage holds files of saves that were given up: the folders of those that were not."""


@dataclass(frozen=True, slots=True)
class Say:
    text: str


@dataclass(frozen=True, slots=True)
class Warn:
    text: str
    to_callbacks: bool = True


@dataclass(frozen=True, slots=True)
class WaitFor:
    what: str | None


@dataclass(frozen=True, slots=True)
class ShowProgress:
    progress: Progress
    total_steps: int | None


Command = (
    Send
    | Connect
    | Place
    | SplitDatasets
    | ShutDownDatasets
    | Launch
    | Grow
    | DumpStacks
    | SuspectWorkers
    | KillWorker
    | ProbeCluster
    | WriteCommit
    | CleanUp
    | Say
    | Warn
    | WaitFor
    | ShowProgress
)
