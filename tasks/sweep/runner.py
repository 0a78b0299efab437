"""Runs one trial as a subflow, on a thread of the sweep's process."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import httpx

from relight.schema import bounds
from relight.schema.errors import Error, RelightError, RunIsLive
from relight.schema.events import Event
from relight.schema.job.model import Job
from relight.schema.metrics import score
from relight.schema.run import Run
from relight.tasks.claim import Claim
from relight.tasks.cluster.group.worker_pool import WorkerPool
from relight.tasks.controller.cancel import Cancel
from relight.tasks.controller.loop import Inbox
from relight.tasks.controller.reporter import Watcher, watchers
from relight.tasks.files import trial_folder
from relight.tasks.prefect_ui import prefect_internals


class TrialContext(NamedTuple):
    """What a trial gets from its sweep, where any other run makes its own."""

    sweep: Claim
    pool: WorkerPool
    cancel: Cancel
    baseline_config: dict[str, Any] | None
    """The config with which `evaluate` scores the promoted model. None if it does not."""


trial_context: ContextVar[TrialContext | None] = ContextVar("trial_context", default=None)
"""Set in a trial's flow alone. It cannot be a parameter of the flow, as Prefect stores those."""


class Measured(NamedTuple):
    number: int
    step: int
    value: float
    total_steps: int


class Done(NamedTuple):
    number: int
    result: Run | Error | BaseException | None
    """An `Error` if the run was refused or cannot be trusted. None if a cancel came first."""


class TrialRunner(Watcher):
    """Tells the sweep's inbox of the trial's metric, if one is given, and of its end."""

    def __init__(
        self, number: int, context: TrialContext, metric: str | None, inbox: Inbox
    ) -> None:
        self.context, self._number, self._metric, self._inbox = context, number, metric, inbox
        self.began_at, self.has_workers = time.monotonic(), False
        self._total_steps = 0
        self._ended: Run | None = None

    def run(self, flow: Callable[..., Any], job: Job, run_id: str) -> None:
        trial_context.set(self.context)
        watchers.set([self])
        try:
            self._inbox.put(Done(self._number, self._call(flow, job, run_id)))
        except BaseException as error:  # Prefect may fail to hear of an end that is stored
            self._inbox.put(Done(self._number, self._ended or error))

    def event(self, event: Event) -> None:
        match event.kind:
            case "attempt_started":
                self.has_workers = True
            case "warning":
                self.context.sweep.reporter.warn(f"Trial {self._number}: {event.message}")
            case "run_ended":
                self._ended = event.run
            case "report" | "checkpoint" if self._metric and not event.rank:
                if (value := score(event.metrics, self._metric)) is not None:
                    self._inbox.put(
                        Measured(self._number, event.step or 0, value, self._total_steps)
                    )

    def expecting(self, total_steps: int) -> None:
        self._total_steps = total_steps

    def _call(self, flow: Callable[..., Any], job: Job, run_id: str) -> Run | Error | None:
        """Call the flow, and again while Prefect's server is down or another holds the run."""
        deadline = time.monotonic() + job.failure.start_timeout_s
        while not self.context.cancel.is_requested():
            try:
                with prefect_internals.new_subflows():
                    result = flow(job, run_id, return_state=True).result(raise_on_failure=False)
            except httpx.HTTPError as error:
                result = RelightError(f"Prefect's server cannot make a trial's flow run: {error}")
                if not self._ended and time.monotonic() > deadline:
                    raise result from None
            else:
                if isinstance(result, Run):
                    return trial_folder.shared_change(result, job) or result
                is_busy = isinstance(result, RunIsLive) and time.monotonic() < deadline
                if not (self._ended or is_busy or self.context.cancel.is_requested()):
                    return Error.of(result, "final")
            if self._ended:
                return self._ended
            if not self.context.cancel.is_requested():
                time.sleep(bounds.TRIAL_RETRY_S)
        return None
