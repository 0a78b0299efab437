"""Supplies a run with its code, its workers and its cancel flag.

A run that is started on its own has a plain `Host`, which creates all of these. A sweep gives each
trial a `TrialHost`, which lends the sweep's code and workers. The flow and its tasks call the same
methods on either, so they never ask whether a run is a trial.
"""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from prefect.runtime import deployment

from relight.errors import Refused
from relight.job.check import check_job, lacks_code
from relight.job.model import Job
from relight.run.model import Flow, Run
from relight.runtime.cluster import connection
from relight.runtime.cluster.group.worker_pool import WorkerPool
from relight.runtime.controller.cancel import Cancel
from relight.runtime.controller.loop import Inbox
from relight.runtime.controller.reporter import Watcher
from relight.runtime.files import provenance
from relight.runtime.files.code import Code, read_code
from relight.runtime.files.provenance import Provenance
from relight.storage import code as stored_code
from relight.storage.runlog import lease, reader
from relight.storage.runlog.log import Log
from relight.storage.store import Store
from relight.tasks.prefect_ui.states import is_recovery, submission_key


class Host:
    """Serves one claim of one run. A run that goes on after a pause gets a new host."""

    sweep_id: str | None = None
    """The id of the sweep that runs this trial, which is recorded in the claim."""
    secrets: Mapping[str, str] = {}
    """The secrets that are known before the run looks for its own."""
    keeps_workers = False
    """Whether the workers are still wanted after training."""
    waits_out_pauses = True
    """Whether the run waits to be resumed after it was paused in Prefect."""

    def __init__(self, inbox: Inbox | None = None) -> None:
        self.inbox = inbox or Inbox()
        self.cancel = Cancel(wake=lambda: self.inbox.put(None))

    def check_access(self, job: Job, storage: Store) -> None:
        """Raise if the job's storage or its cluster cannot be reached."""
        storage.probe()
        connection.check_reachable(job.cluster)

    def check_may_claim(self, run_id: str, run: Run | None) -> None:
        """Raise if what is stored under this id is not the run that was meant."""
        if run is None and is_recovery():
            raise lease.deleted_before_resume(run_id)

    def code_for(
        self, job: Job, run_id: str, storage: Store, watcher: Watcher, held: ExitStack
    ) -> tuple[Job, Code, Provenance]:
        """Choose the code to run, and return it with a job whose paths lead into that code.

        The run uses the working folder as it is today. It uses its stored code instead if this
        machine lacks the folder, or if the run was submitted together with its code.
        """
        run = reader.load(storage.at(run_id))
        if submission_key() and not run:
            raise Refused(
                f"{run_id} was submitted to {storage.url}, and is not there as the work pool "
                "sees it. Submit with a --storage that both see, such as s3://bucket/runs."
            )
        is_submitted = bool(run and run.submission and deployment.id)
        if not (run and run.code and has_code_for(run, job) and (is_submitted or lacks_code(job))):
            check_job(job)
            code = read_code(job)
            return job, code, provenance.of(job, code)
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="relight-code-")))
        stored_code.unpack(stored_code.folder_of(storage, run), run.code, folder)
        if not is_submitted:
            lacking = "" if run.code.is_whole else ", which lacks any large or untracked files"
            watcher.say(f"{job.working_dir} is not here, so the run uses its stored code{lacking}.")
        check_job(here := job.moved_to(folder))
        # The code is sent even to a local Ray, so that the files which trainers write are kept.
        code = read_code(here, is_sent=True, origin=job.working_dir)
        return here, code, provenance.with_packages(Provenance(run.code, {}))

    def worker_pool(self, log: Log, held: ExitStack) -> WorkerPool:
        """Return a pool that the run may use until `held` is closed."""
        held.callback((pool := WorkerPool(log.run.url, log.term, self.inbox)).close)
        return pool

    def baseline_config(
        self, job: Job, flow: Flow, secrets: Mapping[str, str]
    ) -> dict[str, Any] | None:
        """Return the config with which `evaluate` scores the promoted model, if it has to."""
        return job.config if flow == "retrain" else None


given_host: ContextVar[Host | None] = ContextVar("given_host", default=None)
"""The host for the next flow that is called. It is no parameter, as Prefect would store that."""


def has_code_for(run: Run | None, job: Job) -> bool:
    """Whether the run has stored the working folder that this job names."""
    if not (run and run.code and run.code.archive):
        return False
    return run.job.get("working_dir") == job.working_dir
