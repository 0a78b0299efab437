"""The records of a run's log.

Each record states one thing that happened to the run, and is stored as an `Entry` in a file of its
own. `history` replays them into a `Run`. The field names are part of the stored format.
"""

from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field

from relight.errors import Error
from relight.job import withholding
from relight.run.attempt import Outcome, Progress, RestoredFrom
from relight.run.data import Data, Metrics, Step
from relight.run.model import (
    CodeInfo,
    Commit,
    OwnerInfo,
    Parent,
    Promotion,
    Status,
    Submission,
    Trial,
)

FORMAT = 3
"""The newest format that this release reads. Each file records the oldest that can represent it."""


class Claimed(Data):
    """A new owner has claimed the run. The log index of this record is the owner's term."""

    kind: Literal["claimed"] = "claimed"
    owner: OwnerInfo
    job: dict[str, Any] | None = None
    """A new job version, if the job differs from the last."""
    baseline_version: int | None = None
    """The version of the promoted model that the run must beat. Only the first claim's is used."""
    code: CodeInfo | None = None
    parent: Parent | None = None


class Submitted(Data):
    """The owner has released the run, so that a deployment's flow run can claim it."""

    kind: Literal["submitted"] = "submitted"
    submission: Submission
    code: CodeInfo


class AttemptStarted(Data):
    kind: Literal["attempt_started"] = "attempt_started"
    number: int
    workers: int
    from_step: Step
    restored_from: RestoredFrom | None = None
    nodes: tuple[str, ...] = ()
    code_hash: str | None = None


class AttemptEnded(Data):
    kind: Literal["attempt_ended"] = "attempt_ended"
    outcome: Outcome
    error: Error | None = None
    consequences: tuple[Error, ...] = ()
    note: str | None = None
    unstored: tuple[str, ...] = ()
    pending_step: Step | None = None
    """The step of a complete save that is still uploading, from which the next attempt resumes."""
    progress: Progress = Progress()


class Committed(Data):
    kind: Literal["committed"] = "committed"
    commit: Commit
    retires: tuple[int, ...] = ()
    """Indexes of the commits that this one pushes out. Their files are deleted afterwards."""
    progress: Progress = Progress()
    parent: Parent | None = Field(None, exclude_if=lambda parent: parent is None)
    """The checkpoint that a fork copied, if the one named in its claim was retired meanwhile."""


class Retired(Data):
    """The commits with these log indexes are no longer kept."""

    kind: Literal["retired"] = "retired"
    commits: tuple[int, ...]


class Damaged(Data):
    """A damaged checkpoint is set aside. The next controller checks whether it was repaired."""

    kind: Literal["damaged"] = "damaged"
    commit: int
    problem: str


class Rewound(Data):
    """`resume --from-step` has set aside the checkpoints above this step."""

    kind: Literal["rewound"] = "rewound"
    step: Step


class Evaluated(Data):
    """The job's `evaluate` has scored a checkpoint or the promoted model, or has failed to."""

    kind: Literal["evaluated"] = "evaluated"
    commit: int | None
    """The log index of the checkpoint, or None for the promoted model."""
    metrics: Metrics = {}
    error: Error | None = None


class Tried(Data):
    """A sweep's trial has begun, passed a rung or ended."""

    kind: Literal["tried"] = "tried"
    trial: Trial


class Offered(Data):
    """The run has offered a checkpoint for promotion, as the model that has the run's name."""

    kind: Literal["offered"] = "offered"
    promotion: Promotion


class Ended(Data):
    kind: Literal["ended"] = "ended"
    status: Status
    error: Error | None = None
    recovering: bool = False
    """Whether the run crashed, and is about to be resumed automatically."""


class Deleted(Data):
    """The run has been deleted. This record remains as its tombstone."""

    kind: Literal["deleted"] = "deleted"
    fences: tuple[int, ...] = ()
    """Log indexes at which a replaced owner could still write. They stay occupied for good."""


Record = (
    Claimed
    | AttemptStarted
    | AttemptEnded
    | Committed
    | Retired
    | Damaged
    | Rewound
    | Submitted
    | Evaluated
    | Tried
    | Offered
    | Ended
    | Deleted
)


def format_of(record: Record) -> int:
    """Return the oldest format that can represent the record.

    The number makes an earlier release refuse a record that it would misread or take for damage.
    """
    if isinstance(record, Committed) and (record.parent or record.commit.borrows):
        return 3
    if isinstance(record, Claimed) and withholding.lacking(record.job or {}):
        return 3
    is_of_sweep = isinstance(record, Claimed) and "sweep" in (record.job or ())
    return 2 if is_of_sweep or isinstance(record, Submitted | Evaluated | Tried) else 1


class Entry(Data):
    """One file of the log."""

    format: int = 1
    term: int
    nonce: str
    """A random value, by which a writer whose reply was lost can tell if the file is its own."""
    at: AwareDatetime
    record: Annotated[Record, Field(discriminator="kind")]
