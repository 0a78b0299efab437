"""Runs one trial as a subflow, on a thread of the sweep's process.

A trial is an ordinary run. Everything that it borrows from its sweep is in its `TrialHost`.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from relight import bounds
from relight.errors import Error, Refused, RelightError, RunIsLive
from relight.job.model import Job
from relight.run.events import Event
from relight.run.metrics import score
from relight.run.model import Flow, Run
from relight.runtime.cluster.group.worker_pool import WorkerPool
from relight.runtime.controller.loop import Inbox
from relight.runtime.controller.reporter import Watcher, watchers
from relight.runtime.files import trial_folder
from relight.runtime.files.code import Code
from relight.runtime.files.provenance import Provenance
from relight.storage.runlog.log import Log
from relight.storage.store import Store
from relight.tasks.claim import Claim
from relight.tasks.host import Host, given_host
from relight.tasks.prefect_ui import prefect_internals


class TrialHost(Host):
    """Lends a trial the code, the secrets and one worker pool of its sweep."""

    keeps_workers = True
    waits_out_pauses = False

    def __init__(
        self, sweep: Claim, pool: WorkerPool, baseline_config: dict[str, Any] | None
    ) -> None:
        """`baseline_config` holds references in place of secrets, as a recorded job does."""
        super().__init__(pool.inbox)
        self.sweep, self.pool, self._baseline_config = sweep, pool, baseline_config
        self.sweep_id, self.secrets = sweep.log.run.run_id, sweep.secrets

    def check_access(self, job: Job, storage: Store) -> None:
        """The sweep has already checked the storage and the cluster, for all of its trials."""

    def check_may_claim(self, run_id: str, run: Run | None) -> None:
        if run and run.sweep != self.sweep_id:
            raise Refused(f"There is a run {run_id} already, which is no trial of this sweep.")

    def code_for(
        self, job: Job, run_id: str, storage: Store, watcher: Watcher, held: ExitStack
    ) -> tuple[Job, Code, Provenance]:
        sweep = self.sweep
        assert sweep.log.run.code
        info = sweep.log.run.code.model_copy(update={"sweep": self.sweep_id})
        return job.moved_to(Path(sweep.job.working_dir or "")), sweep.code, Provenance(info, {})

    def worker_pool(self, log: Log, held: ExitStack) -> WorkerPool:
        return self.pool

    def baseline_config(
        self, job: Job, flow: Flow, secrets: Mapping[str, str]
    ) -> dict[str, Any] | None:
        if not (config := self._baseline_config):
            return config
        return job.model_copy(update={"config": config}).with_secrets(secrets).config


class Measured(NamedTuple):
    """A trial has reported the metric by which the sweep prunes."""

    number: int
    step: int
    value: float
    total_steps: int


class Done(NamedTuple):
    """A trial's flow has returned or raised."""

    number: int
    result: Run | Error | BaseException | None
    """An `Error` if the run was refused or cannot be trusted. None if a cancel came first."""


class TrialRunner(Watcher):
    """Calls a trial's flow, and puts each value of `metric` and the result in the sweep's inbox."""

    def __init__(self, number: int, host: TrialHost, metric: str | None, inbox: Inbox) -> None:
        self.host, self._number, self._metric, self._inbox = host, number, metric, inbox
        self.began_at, self.has_workers = time.monotonic(), False
        self._total_steps = 0
        self._ended: Run | None = None

    def run(self, flow: Callable[..., Any], job: Job, run_id: str) -> None:
        given_host.set(self.host)
        watchers.set([self])
        try:
            self._inbox.put(Done(self._number, self._call(flow, job, run_id)))
        except BaseException as error:  # Prefect may fail after the run's end was stored.
            self._inbox.put(Done(self._number, self._ended or error))

    def event(self, event: Event) -> None:
        match event.kind:
            case "attempt_started":
                self.has_workers = True
            case "warning":
                self.host.sweep.reporter.warn(f"Trial {self._number}: {event.message}")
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
        """Call the flow. Retry while Prefect's server is down or another process owns the run."""
        deadline = time.monotonic() + job.failure.start_timeout_s
        while not self.host.cancel.is_requested():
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
                if not (self._ended or is_busy or self.host.cancel.is_requested()):
                    return Error.of(result, "final")
            if self._ended:
                return self._ended
            if not self.host.cancel.is_requested():
                time.sleep(bounds.TRIAL_RETRY_S)
        return None
