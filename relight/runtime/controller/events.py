"""The events that go into an attempt's state machine, and the commands that come out.

`states/` handles the events. `loop.py` carries out the commands, and hands those about workers to
the cluster. Times are seconds on the controller's monotonic clock.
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
    """The worker's id. A worker with no rank may still be uploading an earlier attempt's save."""
    news: Sequence[m.News]


@dataclass(frozen=True, slots=True)
class NewWorkerFailed:
    """A worker has failed while it was starting, before it was given a rank."""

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
    """The group of workers is not ready yet."""

    waiting_for: str
    lacks_room: bool


@dataclass(frozen=True, slots=True)
class DatasetsSplit:
    error: Error | None = None


@dataclass(frozen=True, slots=True)
class Launched:
    run: Run
    """The run as the log now has it, which includes this attempt."""


@dataclass(frozen=True, slots=True)
class Grown:
    """The workers for a larger group are ready."""

    size: int


@dataclass(frozen=True, slots=True)
class Stacks:
    """The ranks' stacks, which `DumpStacks` asked for."""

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
    """The run is to be cancelled. The loop repeats this event for as long as that holds."""

    reason: str
    at: float


@dataclass(frozen=True, slots=True)
class NodeWarned:
    """A node has had a notice that it will go away. This event is repeated while that holds."""

    node: str
    source: str
    deadline: float


@dataclass(frozen=True, slots=True)
class ClusterDown:
    """The cluster's head is gone. This event is repeated while that holds."""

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
    """The rank whose worker gets the message, or None for every rank."""


@dataclass(frozen=True, slots=True)
class Tell:
    """Send a message to the worker with this id, which may be a spare."""

    worker: str
    message: m.Command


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
    """Call the job's dataset functions, and split their datasets. Answered with `DatasetsSplit`."""


@dataclass(frozen=True, slots=True)
class ShutDownDatasets:
    pass


@dataclass(frozen=True, slots=True)
class Launch:
    """Record the attempt's start, and start its trainers. Answered with `Launched`."""

    rendezvous: m.Listening | None
    """Where the trainers meet. It is None if the attempt has failed already, and none starts."""


@dataclass(frozen=True, slots=True)
class Grow:
    """Look for room for a larger group, and for spares. Answered with `Grown`, if one is ready."""

    keep: frozenset[str]


@dataclass(frozen=True, slots=True)
class DumpStacks:
    """Collect every rank's stack. Answered with `Stacks`, which repeats `is_stall`."""

    is_stall: bool


@dataclass(frozen=True, slots=True)
class SuspectWorkers:
    """Count a worker as lost after a shorter silence, since there is a sign that one has died."""


@dataclass(frozen=True, slots=True)
class KillWorker:
    rank: int
    reason: str


@dataclass(frozen=True, slots=True)
class ProbeCluster:
    """Check whether the cluster is still up. Answered with `ClusterDown` if it is not."""


@dataclass(frozen=True, slots=True)
class WriteCommit:
    """Append a stored save's commit to the run's log. Answered with `CommitWritten`."""

    commit: Commit
    progress: Progress
    lenders: frozenset[str] = frozenset()
    """The folders of the checkpoints that must not be retired, since later saves may borrow."""


@dataclass(frozen=True, slots=True)
class CleanUp:
    """Remove from storage what the attempt should not leave behind. Answered with `CleanedUp`."""

    retire_from: int | None
    """The attempt's checkpoints from this step on are not to be trusted."""
    delete_all_but: frozenset[str] | None
    """The uncommitted folders to keep while all others are deleted, or None to delete none."""


@dataclass(frozen=True, slots=True)
class Say:
    text: str


@dataclass(frozen=True, slots=True)
class Warn:
    text: str
    to_callbacks: bool = True


@dataclass(frozen=True, slots=True)
class WaitFor:
    """Show the user what the run is waiting for. None means that the wait is over."""

    what: str | None


@dataclass(frozen=True, slots=True)
class ShowProgress:
    progress: Progress
    total_steps: int | None


Command = (
    Send
    | Tell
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
