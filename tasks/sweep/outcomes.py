"""Pure functions that score an ended trial, and decide whether its error stops the sweep."""

import re
from collections.abc import Sequence

from relight.errors import ClusterLost, Diverged, Error, Replaced, StartFailed, StorageError
from relight.job.sweep import Sweep
from relight.run.metrics import by_name, score
from relight.run.model import Run, Status, Trial
from relight.tasks.promote import candidate

FIRST_FEW = 3
PLACEMENT_FIELDS = ("workers", "resources", "rank_resources", "evaluate")


def ended(trial: Trial, run: Run, metric: str) -> Trial:
    """Update a trial from its ended run. It is scored by the checkpoint that it would promote."""
    metrics = candidate(run)[1] if run.checkpoints and run.status == Status.FINISHED else {}
    metrics = by_name(run.metrics) | by_name(metrics)
    status = trial.status if trial.status == "PRUNED" else run.status
    error = run.error
    if run.status == Status.FINISHED:  # It may have been pruned during its last step.
        status = Status.FINISHED
        if metric not in metrics:
            message = (
                f"sweep.metric is {metric!r}, which the trial never reported (its metrics: "
                f"{', '.join(metrics) or 'none':.300}). Correct the name and resume, or report it "
                "and start a new sweep."
            )
            status, error = Status.ERRORED, Error("MetricMissing", message, "final")
    if error and trial.number > FIRST_FEW:  # The trial's own run keeps the traceback.
        error = Error(error.type, error.message[:300], error.kind, error.rank)
    value = score(metrics, metric) if status in (Status.FINISHED, "PRUNED") else None
    facts = {"status": status, "step": run.step, "score": value, "error": error}
    return trial.model_copy(update=facts)


def was_taken_over(trial: Trial, result: object) -> bool:
    """Whether a trial that should still be running stopped because its run got a new owner."""
    error = result.error if isinstance(result, Run) else result
    is_replaced = isinstance(error, Error) and error.type == Replaced.__name__
    return is_replaced and trial.status == Status.RUNNING


def stopping_error(trials: Sequence[Trial], settings: Sweep) -> Error | None:
    """Find an error that no trial's parameters caused, and that later trials would meet too."""
    trials = _still_relevant(trials, settings)
    outages = (trial.error for trial in trials if _met_outage(trial, settings))
    return next(outages, None) or _common_error(trials, settings)


def to_resume(trials: Sequence[Trial], settings: Sweep) -> list[Trial]:
    """List the trials that a resumed sweep continues.

    They include those whose error stopped the sweep, since its cause may have been fixed.
    """
    trials, over = _still_relevant(trials, settings), ["PRUNED", Status.FINISHED]
    if not _common_error(trials, settings):
        over.append(Status.ERRORED)
    return [trial for trial in trials if trial.status not in over or _met_outage(trial, settings)]


def may_prune(step: int, length: int) -> bool:
    """Whether a trial may be pruned at this step.

    Early values say little about the final one, and stopping a trial at its end saves no time.
    """
    return length / 20 <= step < length


def _still_relevant(trials: Sequence[Trial], settings: Sweep) -> list[Trial]:
    """Leave out the trials that failed with a value which has since been taken out of the space."""
    return [
        trial
        for trial in trials
        if not trial.error or all(settings.allows(*each) for each in trial.params.items())
    ]


def _met_outage(trial: Trial, settings: Sweep) -> bool:
    """Whether the cluster or the storage failed the trial.

    If trials ask for different resources, one that got no workers may have asked for too much.
    That is not an outage.
    """
    asks_alike = not any(key.partition(".")[0] in PLACEMENT_FIELDS for key in settings.space)
    kinds: list[type[Exception]] = [ClusterLost, StorageError]
    if asks_alike:
        kinds.append(StartFailed)
    return any(trial.error and trial.error.type == kind.__name__ for kind in kinds)


def _common_error(trials: Sequence[Trial], settings: Sweep) -> Error | None:
    """Find the error with which the first trials have all failed, unless any trial has worked."""
    first = trials[:FIRST_FEW]
    errors = [t.error for t in first if t.error and t.error.type != Diverged.__name__]
    kinds = {(error.type, re.sub(r"\d[\d.e+-]*", "", error.message)) for error in errors}
    has_worked = any(trial.score is not None for trial in trials)
    is_alike = len(errors) == min(FIRST_FEW, settings.count) and len(kinds) == 1
    return errors[0] if is_alike and not has_worked else None
