"""The records of a run's log."""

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
"""The highest that this release reads. Each file has the lowest that holds what it says."""


class Claimed(Data):
    """A new owner. The index of this record is its term."""

    kind: Literal["claimed"] = "claimed"
    owner: OwnerInfo
    job: dict[str, Any] | None = None
    """A new job version, if the job differs from the last."""
    baseline_version: int | None = None
    """Counts in the first claim only."""
    code: CodeInfo | None = None
    parent: Parent | None = None


class Submitted(Data):
    """The owner lets go of the run, for a deployment's flow run to take it up."""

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
    """Of a whole save that is still being uploaded, and that the next attempt goes on from."""
    progress: Progress = Progress()


class Committed(Data):
    kind: Literal["committed"] = "committed"
    commit: Commit
    retires: tuple[int, ...] = ()
    """Indexes of the commits that this one pushes out. Their files are deleted afterwards."""
    progress: Progress = Progress()
    parent: Parent | None = Field(None, exclude_if=lambda parent: parent is None)
    """What a fork has copied, if the checkpoint that its claim names was retired before that."""


class Retired(Data):
    kind: Literal["retired"] = "retired"
    commits: tuple[int, ...]


class Damaged(Data):
    """Sets a checkpoint aside. The next owner checks it again, as it may have been repaired."""

    kind: Literal["damaged"] = "damaged"
    commit: int
    problem: str


class Rewound(Data):
    """`resume --from-step`: sets aside the checkpoints above this step."""

    kind: Literal["rewound"] = "rewound"
    step: Step


class Evaluated(Data):
    """The job's `evaluate` has scored a checkpoint or the promoted model, or has failed to."""

    kind: Literal["evaluated"] = "evaluated"
    commit: int | None
    """None for the promoted model."""
    metrics: Metrics = {}
    error: Error | None = None


class Tried(Data):
    """A sweep's trial has begun, passed a rung or ended."""

    kind: Literal["tried"] = "tried"
    trial: Trial


class Offered(Data):
    """The run offered a checkpoint as the model with its name."""

    kind: Literal["offered"] = "offered"
    promotion: Promotion


class Ended(Data):
    kind: Literal["ended"] = "ended"
    status: Status
    error: Error | None = None
    recovering: bool = False
    """The run crashed, and is about to be resumed with no person involved."""


class Deleted(Data):
    """The tombstone."""

    kind: Literal["deleted"] = "deleted"
    fences: tuple[int, ...] = ()
    """Indexes that a replaced owner could still write. They are never freed."""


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
    """An earlier release must refuse a record that it would take for damage, or misread."""
    if isinstance(record, Committed) and record.parent:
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
    """Lets a writer whose reply was lost see whether the file is its own."""
    at: AwareDatetime
    record: Annotated[Record, Field(discriminator="kind")]
