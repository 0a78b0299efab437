"""Notices that a job judges by a metric which its checkpoints lack, such as a misspelt one."""

from relight.job.best import section_of
from relight.run.metrics import by_name
from relight.run.model import Run
from relight.wording import did_you_mean, listed


def missing_metric(run: Run) -> str | None:
    """Return a warning if `checkpoint.best` or `promote` names a metric that no checkpoint has.

    A save with no metrics at all, such as a timed one before the first validation, proves nothing
    until the metric has been reported without a save, or training has finished.
    """
    judged = [c for c in run.checkpoints if c.is_evaluated or not run.job.get("evaluate")]
    saved = {name for commit in judged for name in by_name(commit.metrics)}
    has_finished = bool(run.attempts) and run.attempts[-1].outcome == "finished"
    # A retraining can also be judged by what it last reported.
    for section, known in (("checkpoint.best", saved), ("promote", saved | run.metrics.keys())):
        metric = section_of(run.job, section).get("metric")
        if not (judged and metric) or metric in known:
            continue
        if saved or has_finished or metric in run.metrics:
            return (
                f"{section}.metric is {metric!r:.80}, which no save has had so far (they have: "
                f"{listed(metric, saved):.300}).{did_you_mean(metric, saved)} Only a checkpoint "
                "with that metric is kept as the best: correct the name, or pass it to save."
            )
    return None
