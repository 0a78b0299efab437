"""The task that scores a run's checkpoints while it trains, on a thread beside the controller's."""

import contextvars
import math
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from relight.schema import bounds
from relight.schema.data import Metrics
from relight.schema.errors import Error, StartFailed
from relight.schema.events import Line, Point
from relight.schema.job.sections import Failure
from relight.schema.policies import FailurePolicy, GiveUp, Retry
from relight.schema.records import Evaluated
from relight.schema.run import Commit, Run
from relight.storage.journal import NO_RANK
from relight.storage.runlog.log import Log
from relight.storage.store import Store
from relight.storage.threads import spawn
from relight.tasks.checkpointing import restore_point
from relight.tasks.cluster.evaluator import Evaluator
from relight.tasks.cluster.ray_cluster import RayCluster
from relight.tasks.controller.cancel import Cancel
from relight.tasks.controller.events import Connect
from relight.tasks.controller.reporter import Reporter
from relight.tasks.prefect_ui.states import mark, task_run
from relight.tasks.protocol.messages import Output, Source


class Subject(NamedTuple):
    """What is to be scored: one of the run's checkpoints, or the promoted model."""

    source: Source
    commit: Commit | None
    """None for the promoted model."""
    config: dict[str, Any] | None = None
    """The config to score it with, in place of the job's."""

    def __str__(self) -> str:
        return f"step {self.source.step}" if self.commit else "the promoted model"


def baseline_subject(storage: Store, run: Run, config: dict[str, Any]) -> Subject | None:
    """The model that the run must beat, if there is one."""
    source = restore_point.baseline(storage, run)
    return Subject(source, None, config) if source else None


class Evaluations:
    """Chooses what to score next, has the `Evaluator` score it, and records the result.

    What is left to score follows from the log alone, so a new controller simply goes on. `run` is
    on the task's thread, and `finish` and `close` are called from the controller's.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        log: Log,
        reporter: Reporter,
        cancel: Cancel,
        policy: FailurePolicy,
        budgets: Failure,
        baseline: Subject | None,
    ) -> None:
        self._evaluator, self._log, self._reporter, self._cancel = evaluator, log, reporter, cancel
        self._policy, self._budgets, self._baseline = policy, budgets, baseline
        self._stopped = threading.Event()
        self._is_last, self._has_warned = False, False
        self._placed_at = self._retry_at = -math.inf
        self._task = spawn(partial(contextvars.copy_context().run, evaluate, self))

    def finish(self, cluster: RayCluster, *, keeps_workers: bool) -> Error | None:
        """Wait until the last checkpoint is scored. Returns the error, if that was given up."""
        self._placed_at, self._is_last = time.monotonic(), True
        self._evaluator.inbox.put(None)
        while not self._task.done():
            if self._next():  # or a cluster that is lost by now would fail a finished run
                if cluster.driver and cluster.driver.lost:
                    cluster.carry_out(Connect())
                self._reporter.wait_for("the last checkpoint to be scored")
                unplaced = self._evaluator.unplaced
                if not keeps_workers or cluster.lacks_room or (unplaced and unplaced.lacks_room):
                    cluster.make_room()
            self._cancel.check()
            wait([self._task], bounds.TICK_S)
        self._cancel.check()
        error: Error | None = self._task.result()
        return error

    def close(self) -> None:
        self._stopped.set()
        self._evaluator.inbox.put(None)
        wait([self._task], bounds.CANCEL_STEP_S)

    def run(self) -> Error | None:
        try:
            while not self._is_stopped():
                is_last = self._is_last  # read first, as the last commit comes before it is set
                if not self._next():
                    if is_last:
                        break
                    self._evaluator.idle()
                elif error := self._try_next():
                    return error
            return None
        finally:
            self._evaluator.close()

    def _is_stopped(self) -> bool:
        return self._stopped.is_set() or self._cancel.is_requested()

    def _next(self) -> Subject | None:
        """Choose the promoted model, and then always the newest checkpoint: others are skipped."""
        run = self._log.run
        if self._baseline and not run.evaluation.has_baseline:
            return self._baseline
        if run.checkpoints and not (newest := run.checkpoints[-1]).is_evaluated:
            return Subject(restore_point.source_of(run, newest), newest)
        return None

    def _try_next(self) -> Error | None:
        """Score the next subject if there is a worker. Returns the error, if it gives up."""
        try:
            if not self._place():
                return None
        except StartFailed as failure:
            error = Error(type(failure).__name__, str(failure), "final")
            self._log.append(Evaluated(commit=None, error=error))
            return self._give_up(error, f"its worker cannot be had. {failure}")
        with self._pinned_next() as subject:
            if subject is None:
                return None
            result = self._evaluator.score(
                subject.source, subject.config, self._show, self._is_stopped
            )
            if isinstance(result, Error):
                return self._after_failure(subject, result)
            if result is not None:
                self._record(subject, result)
        return None

    def _place(self) -> bool:
        """Ask for the worker, and say if it is ready. The wait is bounded once training is over."""
        has_begun = self._is_last or self._reporter.pulse.attempt
        if has_begun and time.monotonic() >= self._retry_at and self._evaluator.place():
            self._placed_at = time.monotonic()
            return True
        unplaced, timeout_s = self._evaluator.unplaced, self._budgets.start_timeout_s
        what = unplaced.waiting_for if unplaced else "the cluster"
        if self._is_last and time.monotonic() - max(self._placed_at, self._retry_at) > timeout_s:
            raise StartFailed(f"Gave up after {timeout_s:g} s of waiting for {what}.")
        if unplaced and unplaced.lacks_room and not (self._has_warned or self._is_last):
            self._has_warned = True
            self._reporter.warn(f"The evaluation waits for {what}, or else for training to end.")
        self._evaluator.idle()
        return False

    @contextmanager
    def _pinned_next(self) -> Iterator[Subject | None]:
        """Yield the next subject, and keep retention from deleting it meanwhile."""
        with self._log.lock:  # or a commit that is being written could retire it
            subject = self._next()
            self._log.pinned = {subject.commit.index} if subject and subject.commit else set()
        try:
            yield subject
        finally:
            self._log.pinned = set()

    def _record(self, subject: Subject, scores: Metrics) -> None:
        if commit := subject.commit:
            point = Point(commit.attempt, 0, time.time(), commit.step, scores)
            self._log.append(Evaluated(commit=commit.index, metrics=scores))
            self._reporter.pass_on([Output([], [point])])
            self._reporter.check_best_metric()
        else:
            scores = {f"baseline_{name}": value for name, value in scores.items()}
            self._log.append(Evaluated(commit=None, metrics=scores))

    def _after_failure(self, subject: Subject, error: Error) -> Error | None:
        index = subject.commit.index if subject.commit else None
        evaluation = self._log.append(Evaluated(commit=index, error=error)).evaluation
        failed = f"Scoring {subject} failed with {str(error).rstrip('.')}"
        match self._policy.after_evaluation(evaluation, self._budgets, random.Random().random()):
            case Retry(delay_s, reason):
                self._retry_at = time.monotonic() + delay_s
                self._reporter.warn(f"{failed}. Retrying: {reason}.")
            case GiveUp() if not subject.commit:
                # Today's code may be unable to load it, and no later model could ever replace it.
                self._log.append(Evaluated(commit=None))
                self._reporter.warn(f"{failed}. Its stored score will be compared instead.")
            case GiveUp(reason):
                return self._give_up(replace(error, message=f"{subject}: {error.message}"), reason)
        return None

    def _give_up(self, error: Error, reason: str) -> Error:
        self._reporter.warn(
            f"The evaluation is given up: {reason.rstrip('.')}. Training goes on, and the run will "
            f"end ERRORED with {error}"
        )
        return replace(error, message=f"in evaluate, {error.message}")

    def _show(self, lines: list[Line]) -> None:
        attempt = len(self._log.run.attempts)
        ours = [Line(attempt, NO_RANK, line.at, f"[evaluate] {line.text}") for line in lines]
        self._reporter.pass_on([Output(ours, [])])


@task_run("evaluate")
def evaluate(evaluations: Evaluations) -> Error | None:
    if error := evaluations.run():
        mark("Failed", str(error), failed=True)
    return error
