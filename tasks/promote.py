"""The task that promotes a finished run's checkpoint to be the model with the job's name.

It runs at the end of a retraining. If the job names a metric, the checkpoint must beat the
currently promoted model.
"""

from relight.errors import RelightError
from relight.job.best import Promote
from relight.run.data import Metrics
from relight.run.metrics import by_name, score
from relight.run.model import Commit, ModelInfo, Promotion, Run
from relight.run.records import Offered
from relight.runtime.controller.reporter import Reporter
from relight.storage import models
from relight.storage.runlog.log import Log
from relight.storage.store import Store
from relight.tasks.prefect_ui.states import mark, task_run

MAX_SWAPS = 5


class NotPromotable(RelightError):
    """The run has no checkpoint, or not the metric, that promotion needs."""


@task_run("promote")
def promote(run: Run, storage: Store, log: Log, reporter: Reporter) -> None:
    """Promote `run`'s checkpoint if it is better, and record the verdict in `log`.

    `run` is the log's own run, or the best trial if the log belongs to a sweep.
    """
    rule = log.run.rules.promote
    commit, metrics = candidate(run)
    for _ in range(MAX_SWAPS):
        current = models.read_model(storage, run.name)
        verdict = judge(run, commit, metrics, rule, current)
        if verdict.promoted and verdict.version is None:
            after = current.version if current else None
            model = models.publish(storage, run, commit, after=after, metrics=metrics)
            if model is None:
                continue  # Another model was promoted meanwhile, so compare with that one.
            verdict = verdict.model_copy(update={"version": model.version})
        break
    else:
        raise NotPromotable(f"{run.name} kept being promoted by others. Resume to offer it again.")
    log.append(Offered(promotion=verdict))
    if verdict.promoted:
        message = f"Promoted step {commit.step} as {run.name}@{verdict.version}: {verdict.reason}."
        reporter.tell("model_promoted", step=commit.step, metrics=metrics, message=message)
    else:
        reporter.say(f"Not promoted: {verdict.reason}.")
    mark("Promoted" if verdict.promoted else "Not better", verdict.reason)


def candidate(run: Run) -> tuple[Commit, Metrics]:
    """Return the best checkpoint, or else the newest, with the metrics by which it is judged.

    The run's last reported metrics are added only if the checkpoint is of the run's last step. The
    `baseline_` metrics describe the promoted model, so they are always added.
    """
    if not run.checkpoints:
        raise NotPromotable("The run saved no checkpoint, so there is no model to promote.")
    commit = run.best_of(run.checkpoints) or run.checkpoints[-1]
    is_last = commit is run.checkpoints[-1] and commit.step >= run.step
    saved = by_name(commit.metrics)
    reported = {
        name: value
        for name, value in by_name(run.metrics).items()
        if name not in saved and (is_last or name.startswith("baseline_"))
    }
    return commit, reported | commit.metrics


def judge(
    run: Run, commit: Commit, metrics: Metrics, rule: Promote | None, current: ModelInfo | None
) -> Promotion:
    """Decide whether the checkpoint should replace `current`, the promoted model.

    That model's score is the one that this run measured for it, or else the one stored with it.
    """
    new_score = score(metrics, rule.metric) if rule else None
    if rule and new_score is None:
        raise NotPromotable(
            f"Models are compared by {rule.metric!r}, but step {commit.step} has no such finite "
            f"number (its metrics: {', '.join(by_name(metrics)) or 'none':.300}). Pass it to save, "
            "or correct promote.metric."
        )

    def verdict(promoted: bool, reason: str, baseline: float | None = None) -> Promotion:
        return Promotion(
            promoted=promoted,
            reason=reason,
            step=commit.step,
            score=new_score,
            baseline_score=baseline,
        )

    if current is None:
        return verdict(True, "it is the first model")
    if (current.run_id, current.step, current.files) == (run.run_id, commit.step, commit.files):
        already = verdict(True, "it is promoted already")
        return already.model_copy(update={"version": current.version})
    if rule is None or new_score is None:
        return verdict(True, "the job names no metric to compare")
    measured = score(metrics, f"baseline_{rule.metric}")
    if measured is None or current.version != run.baseline_version:
        measured = score(current.metrics, rule.metric)
    if measured is None:
        return verdict(True, f"version {current.version} has no {rule.metric}")
    better = rule.loss(measured) - rule.loss(new_score) > rule.min_delta
    margin = f" by more than {rule.min_delta:g}" if rule.min_delta else ""
    return verdict(
        better,
        f"{rule.metric} {new_score:.6g} {'beats' if better else 'does not beat'} version "
        f"{current.version}'s {measured:.6g}{margin}",
        measured,
    )
