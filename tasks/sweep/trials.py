"""The loop of a sweep, which starts trials, prunes them, and records each in the sweep's log.

Each trial runs on a thread of its own (`runner.py`) and reports to this loop through an inbox, so
only this loop changes the sweep's log and its search.
"""

import contextvars
import queue
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from relight import bounds
from relight.errors import Error, JobError, StartFailed
from relight.job.model import Job
from relight.run.data import Metrics
from relight.run.events import Line
from relight.run.model import Run, Status, Trial
from relight.run.records import Ended, Tried
from relight.runtime.cluster.connection import SharedHead
from relight.runtime.cluster.group.worker_pool import WorkerPool
from relight.runtime.controller.cancel import Cancel
from relight.runtime.controller.loop import Inbox
from relight.storage import checkpoints, models, paths
from relight.storage.journal import NO_RANK
from relight.storage.runlog import lease, reader
from relight.storage.threads import background, each
from relight.tasks.claim import Claim
from relight.tasks.promote import promote
from relight.tasks.sweep import outcomes
from relight.tasks.sweep.runner import Done, Measured, TrialHost, TrialRunner
from relight.tasks.sweep.search import Search
from relight.wording import metrics


class Trials:
    """Runs a sweep's trials, `parallel` at a time, each with a worker pool from `_idle`."""

    def __init__(
        self, job: Job, claim: Claim, flow: Callable[..., Any], inbox: Inbox, *, promoting: bool
    ) -> None:
        """`job` holds references in place of its secrets. `flow` is the flow that trains a run."""
        assert job.sweep
        self._job, self._settings, self._claim, self._log = job, job.sweep, claim, claim.log
        self._flow, self._inbox, self._promoting = flow, inbox, promoting
        self._running: dict[int, TrialRunner] = {}
        self._idle: list[WorkerPool] = []
        self._held = ExitStack()
        self._waiting = deque[int]()
        self._is_closing = False

    def run(self, cancel: Cancel) -> Ended:
        """Start trials until none is left or an error stops the sweep, and promote the best."""
        self._begin()
        self._claim.reporter.wait_for("its trials")
        while not (error := outcomes.stopping_error(self._log.run.trials, self._settings)):
            cancel.check()
            while self._idle and (trial := self._next()):
                self._start(trial)
            if not self._running:
                break
            self._close_idle()
            self._take_turn()
        if error:
            self._say("The next trials would fail alike, so the sweep stops. A resume tries again.")
        elif not self._log.run.best:
            message = f"no trial finished with a finite {self._settings.metric}"
            error = Error("NoBestTrial", message, "final")
        elif self._promoting:
            self._promote(self._log.run.best)
        return Ended(status=Status.ERRORED if error else Status.FINISHED, error=error)

    def close(self, cancel: Cancel) -> None:
        """Make the running trials save and stop, and release the cluster."""
        self._claim.reporter.wait_for("its trials to save and stop" if self._running else None)
        with self._held:
            self._held.callback(self._close_idle)
            self._is_closing, failure = True, None
            for runner in self._running.values():
                runner.host.cancel.request(cancel.reason or "the end of its sweep")
            while self._running:
                for trial_cancel in (runner.host.cancel for runner in self._running.values()):
                    # A second Ctrl-C moves this time back, which ends the grace period.
                    trial_cancel.at = min(trial_cancel.at, cancel.at)
                try:
                    self._take_turn()
                except Exception as error:  # The other trials must stop even if the log fails.
                    failure = error
        if failure:
            raise failure
        for trial in self._log.run.trials:
            # An earlier controller began this trial, and it was never resumed.
            if trial.status == Status.RUNNING:
                self._record(trial, status=Status.ABORTED, step=self._end_leftover(trial))

    def _begin(self) -> None:
        """Create the worker pools, and queue the unfinished trials from the sweep's log."""
        run, head = self._log.run, None
        if self._job.cluster == "local":
            head = SharedHead(self._job)
            self._held.callback(head.close)
        for number in range(self._settings.parallel):
            self._idle.append(WorkerPool(f"{run.url}@{number + 1}", run.term, Inbox(), head))
        for trial in outcomes.to_resume(run.trials, self._settings):
            self._record(trial, status=Status.RUNNING, error=None)
            self._waiting.append(trial.number)
        for trial in run.trials:
            if trial.status == "PRUNED" and trial.score is None:
                step = self._end_leftover(trial)
                self._record(trial, score=trial.rungs[max(trial.rungs)], step=step)
        self._search = Search(self._settings, run.run_id, self._log.run.trials)

    def _end_leftover(self, trial: Trial) -> int:
        """End a trial's run that the sweep's previous controller left RUNNING. Return its step."""
        storage, sweep_id = self._claim.storage, self._log.run.run_id
        run = reader.load(storage.at(trial.run_id))
        if run and run.status == Status.RUNNING and run.owner and run.owner.sweep == sweep_id:
            log = lease.claim(storage, run.run_id, lambda _: lease.tidying(run), sweep=sweep_id)
            checkpoints.delete_unneeded(log)
            log.append(Ended(status=Status.ABORTED))
        return run.step if run else 0

    def _next(self) -> Trial | None:
        run = self._log.run
        if self._waiting:
            return run.trials[self._waiting.popleft() - 1]
        if (params := self._search.propose(number := len(run.trials) + 1)) is None:
            return None
        run_id = paths.trial_id(run.run_id, number)
        return self._record(Trial(number=number, run_id=run_id, params=params))

    def _start(self, trial: Trial) -> None:
        try:
            job = self._job_of(trial)
        except JobError as error:  # Values that are each valid may be invalid together.
            self._note_end(trial, Error.of(error, "final"))
            return
        pool, settings = self._idle.pop(), self._settings
        host = TrialHost(self._claim, pool, self._baseline_config(job))
        metric = settings.metric if settings.prune == "asha" else None
        runner = TrialRunner(trial.number, host, metric, self._inbox)
        self._running[trial.number] = runner
        of_all = f" of {settings.count}" if trial.number <= settings.count else ""
        self._say(f"Trial {trial.number}{of_all} starts: {metrics(trial.params)}")
        background(contextvars.copy_context().run, runner.run, self._flow, job, trial.run_id)

    def _job_of(self, trial: Trial) -> Job:
        """Build a trial's job. It starts from the sweep's copy of `start_from`, which is fixed."""
        run = self._log.run
        start_from = f"{run.run_id}@{run.saved_step}" if run.checkpoints else None
        return self._job.for_trial(trial.params).model_copy(update={"start_from": start_from})

    def _baseline_config(self, trial_job: Job) -> dict[str, Any] | None:
        """Return the config with which a trial scores the promoted model, or None if it need not.

        It is today's config, except that each swept key has the promoted model's own value.
        """
        if not (self._promoting and self._job.evaluate):
            return None
        if any(trial.status == Status.FINISHED for trial in self._log.run.trials):
            return None
        model = models.read_model(self._claim.storage, self._job.name)
        swept = {key.split(".")[1] for key in self._settings.space if key.startswith("config.")}
        promoted_values = {k: v for k, v in model.config.items() if k in swept} if model else {}
        return trial_job.config | self._job.config | promoted_values

    def _take_turn(self) -> None:
        """Handle the next message from a trial, or return after one tick without any."""
        with suppress(queue.Empty):
            match self._inbox.get(timeout=bounds.TICK_S):
                case Measured() as measured:
                    self._judge(measured)
                case Done(number, result):
                    runner = self._running.pop(number)
                    self._idle.append(runner.host.pool)
                    trial = self._log.run.trials[number - 1]
                    if self._was_crowded_out(runner, result):
                        self._waiting.append(number)
                    elif outcomes.was_taken_over(trial, result) and not self._is_closing:
                        self._take_back(trial)
                    else:
                        self._note_end(trial, result)

    def _take_back(self, trial: Trial) -> None:
        """Queue a trial again after another process took it over, unless that was to cancel it.

        Recovery closes the trials of a silent sweep before it closes the sweep. A process that was
        only paused can therefore wake up and still own the sweep, but not its trials. Nobody else
        would resume those trials.
        """
        run = reader.load(self._claim.storage.at(trial.run_id))
        if run and run.status == Status.ABORTED:
            self._note_end(trial, run)
            return
        self._record(trial)  # This raises if the sweep has a new owner too.
        self._say(f"Trial {trial.number} was taken for dead, and will go on.")
        self._waiting.append(trial.number)

    def _judge(self, measured: Measured) -> None:
        """Record a trial's value at a new rung, and prune the trial if it has fallen behind."""
        number, step, value, total_steps = measured
        trials, rung = self._log.run.trials, self._search.rung_at(step)
        trial = trials[number - 1]
        if rung is None or rung <= max(trial.rungs, default=0) or trial.status != Status.RUNNING:
            return
        length = max([total_steps, *(t.step for t in trials if t.status == Status.FINISHED)])
        prunes = self._search.falls_behind(number, rung, value) and outcomes.may_prune(step, length)
        status = "PRUNED" if prunes else trial.status
        self._record(trial, rungs=trial.rungs | {rung: value}, status=status, step=step)
        if prunes:
            self._running[number].host.cancel.request("the sweep's pruner")

    def _note_end(self, trial: Trial, result: Run | Error | BaseException | None) -> None:
        match result:
            case Run():
                trial = outcomes.ended(trial, result, self._settings.metric)
            case Error():
                trial = trial.model_copy(update={"status": Status.ERRORED, "error": result})
            case None:
                return
            case _:
                raise result
        self._search.tell(self._record(trial))
        scored = "" if trial.score is None else f": {self._settings.metric} {trial.score:.6g}"
        why = f": {str(trial.error).splitlines()[0]}" if trial.error else scored
        self._say(f"Trial {trial.number} is {trial.status} at step {trial.step}{why}")

    def _was_crowded_out(self, runner: TrialRunner, result: object) -> bool:
        """Whether the trial timed out waiting for workers while other trials held the cluster."""
        error, others = isinstance(result, Run) and result.error, self._running.values()
        return (
            bool(error and error.type == StartFailed.__name__)
            and time.monotonic() - runner.began_at > self._job.failure.start_timeout_s
            and any(other.has_workers for other in others)
            and not self._is_closing
        )

    def _close_idle(self) -> None:
        """Close the pools that have no trial left, since running trials may need the resources."""
        pools, self._idle = self._idle, []
        each(WorkerPool.close, pools, len(pools) or 1)

    def _promote(self, best_id: str) -> None:
        best = reader.existing(self._claim.storage, best_id)
        baseline = self._baseline_scores(best.baseline_version)
        best = best.model_copy(update={"metrics": baseline | best.metrics})
        promote(best, self._claim.storage, self._log, self._claim.reporter)

    def _baseline_scores(self, version: int | None) -> Metrics:
        """Find the scores of this version of the promoted model. Only the first trials have any."""
        if not (self._job.evaluate and version):
            return {}
        for trial in self._log.run.trials:
            if trial.status == Status.FINISHED:
                run = reader.existing(self._claim.storage, trial.run_id)
                scores = {k: v for k, v in run.metrics.items() if k.startswith("baseline_")}
                if scores and run.baseline_version == version:
                    return scores
        return {}

    def _record(self, trial: Trial, **changes: Any) -> Trial:
        trial = trial.model_copy(update=changes)
        self._log.append(Tried(trial=trial))
        return trial

    def _say(self, text: str) -> None:
        self._claim.reporter.journal.add_lines([Line(0, NO_RANK, time.time(), text)])
        self._claim.reporter.say(text)
