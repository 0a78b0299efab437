"""One start of a run's worker group, as a reader sees it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, model_validator

from relight.errors import Diverged, Error
from relight.gate import conceal
from relight.run.data import Data, Metrics, Step
from relight.wording import count

RescuedFrom = Literal["peer", "memory"]
RestoredFrom = Literal[RescuedFrom, "storage"]
Outcome = Literal["finished", "failed", "preempted", "resized", "cancelled", "lost"]


class Pace(Data):
    """The first and the last step that an attempt has finished."""

    first_step: Step
    first_at: AwareDatetime
    last_step: Step
    last_at: AwareDatetime
    saving_s: float = 0
    """Time between the two that training spent waiting for saves."""

    @property
    def step_s(self) -> float:
        steps = self.last_step - self.first_step
        busy_s = (self.last_at - self.first_at).total_seconds() - self.saving_s
        return max(busy_s, 0) / steps if steps > 0 else 0


class Resume(Data):
    """The verdict on an attempt that went on from an earlier state."""

    exact: bool
    """Whether the resume was verified, and no problem was found."""
    steps_compared: int = 0
    """The steps that were done again, and whose losses were compared with the earlier ones."""
    problems: tuple[Annotated[str, AfterValidator(conceal)], ...] = ()

    def __str__(self) -> str:
        if self.exact:
            return f"exact, with {count(self.steps_compared, 'repeated step')} compared"
        return "not verified" if self.problems == (UNVERIFIED,) else "not exact"


UNVERIFIED = "no verdict on this resume has been recorded."
"""The problem of a resume under an earlier release, or under a controller that died too early."""


class Progress(Data):
    """What the trainers have done in an attempt so far."""

    pace: Pace | None = None
    metrics: Metrics = {}
    """The latest value of each metric."""
    slow_rank: int | None = None
    entry_name: str | None = None
    """The name of the function that the trainers run."""
    resume: Resume | None = None


class Attempt(Data):
    number: int
    workers: int
    from_step: Step
    restored_from: RestoredFrom | None = None
    resume: Resume | None = None
    """None if it started afresh."""
    job_version: int
    code_hash: str | None = None
    nodes: tuple[str, ...] = ()
    """The ids of its nodes, in the order of their ranks."""
    started_at: AwareDatetime
    ended_at: AwareDatetime | None = None
    outcome: Outcome | None = None
    error: Error | None = None
    consequences: tuple[Error, ...] = ()
    """Errors on other ranks that followed from `error`."""
    note: str | None = None
    """Why it was stopped or what was rescued, and whether that cost steps."""
    unstored: tuple[str, ...] = ()
    """Says of each node that had not stored the trainers' files by the end why not."""
    progressed: bool = False
    """Whether it saved a checkpoint at a higher step than any before."""
    pace: Pace | None = None
    aborted_at: AwareDatetime | None = None
    """When a cancel ended the run, if that came between this attempt and the next."""

    @model_validator(mode="before")
    @classmethod
    def _unverified_by_default(cls, fields: Any) -> Any:
        lacks_verdict = isinstance(fields, dict) and not fields.get("resume")
        if lacks_verdict and (fields.get("from_step") or fields.get("restored_from")):
            return {**fields, "resume": Resume(exact=False, problems=(UNVERIFIED,))}
        return fields

    @property
    def diverged_at(self) -> int | None:
        """The step at which it found a NaN, if that is what ended it."""
        if not (self.error and self.error.type == Diverged.__name__):
            return None
        return self.pace.last_step if self.pace else self.from_step
