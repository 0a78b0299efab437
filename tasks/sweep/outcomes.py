"""What a trial's run means to its sweep, and how the sweep ends. Pure functions."""

import re
from collections.abc import Sequence

from relight.schema.errors import Diverged, Error
from relight.schema.job.model import Job
from relight.schema.job.sweep import Sweep
from relight.schema.run import Run, Status, Trial, score
from relight.tasks.promote import candidate

FIRST_FEW = 3


def ended(trial: Trial, run: Run, job: Job, metric: str) -> Trial:
    """Its score is that of the checkpoint which it would offer for promotion."""
    metrics = candidate(run, job)[1] if run.checkpoints and run.status == Status.FINISHED else {}
    metrics = run.metrics | metrics
    status, error = trial.status if trial.status == "PRUNED" else run.status, run.error
    if run.status == Status.FINISHED:  # even if the pruner's word came at its last step
        status = Status.FINISHED
        if metric not in metrics:
            message = (
                f"sweep.metric is {metric!r}, which the trial never reported (its metrics: "
                f"{', '.join(metrics) or 'none':.300}). Report it, or correct the name."
            )
            status, error = Status.ERRORED, Error("MetricMissing", message, "final")
    if error and trial.number > FIRST_FEW:  # each has its traceback in its own run
        error = Error(error.type, error.message[:300], error.kind, error.rank)
    value = score(metrics, metric) if status in (Status.FINISHED, "PRUNED") else None
    facts = {"status": status, "step": run.step, "score": value, "error": error}
    return trial.model_copy(update=facts)


def common_error(trials: Sequence[Trial], settings: Sweep) -> Error | None:
    """The error with which the first trials have all failed, as no setting is then its cause."""
    first = trials[:FIRST_FEW]
    errors = [t.error for t in first if t.error and t.error.type != Diverged.__name__]
    kinds = {(error.type, re.sub(r"\d[\d.e+-]*", "", error.message)) for error in errors}
    has_worked = any(trial.score is not None for trial in trials)
    is_alike = len(errors) == min(FIRST_FEW, settings.count) and len(kinds) == 1
    return errors[0] if is_alike and not has_worked else None


def to_go_on(trials: Sequence[Trial], settings: Sweep) -> list[Trial]:
    """Those that a resume takes up. If their error stopped the sweep, it may have been fixed."""
    over = (
        "PRUNED",
        Status.FINISHED,
        *([] if common_error(trials, settings) else [Status.ERRORED]),
    )
    return [trial for trial in trials if trial.status not in over]


def is_judged(step: int, length: int) -> bool:
    """Early values say little of the last, and a trial that is at its end has nothing to save."""
    return length / 20 <= step < length
