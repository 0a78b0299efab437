"""Runs a flow in this process, for `relight run` and the other commands that train.

To save time, the embedded Ray and Prefect servers start in parallel, while Prefect is imported.
"""

import gc
import os
import signal
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from relight import bounds
from relight.errors import Refused
from relight.flows.console import quieten_prefect
from relight.job.model import Job
from relight.run.events import Event
from relight.run.model import Run, Status
from relight.runtime.controller.cancel import handling_signals
from relight.runtime.controller.reporter import Watcher, watchers
from relight.runtime.embedded import allocation, prefect_server, ray_head
from relight.runtime.protocol import secrets
from relight.storage.managing.forks import origin_for
from relight.storage.paths import check_run_id
from relight.storage.runlog.lease import refuse_if_seen_alive
from relight.storage.runlog.reader import load
from relight.storage.store import Store


class _Ending(Watcher):
    """Notes how the run ended, so that this is known even if Prefect's server is down by then."""

    def __init__(self, watcher: Watcher) -> None:
        self.run: Run | None = None
        self._watcher = watcher
        self._overdue: threading.Timer | None = None

    def event(self, event: Event) -> None:
        if event.kind == "run_ended":
            self.run = event.run
            what = "Prefect to hear of the end"
            self._overdue = threading.Timer(bounds.PREFECT_END_S, self._watcher.waiting, [what])
            self._overdue.start()

    def waiting(self, what: str | None) -> None:
        self.forget()  # The flow is paused and will resume, so its end is not overdue.

    def forget(self) -> None:
        if self._overdue:
            self._overdue.cancel()


def launch(
    job: Job,
    run_id: str | None = None,
    *,
    from_step: int | None = None,
    retrain: bool = False,
    watcher: Watcher | None = None,
) -> Run | None:
    """Run the job's flow. Return the run, however it ended, or None for a skipped retraining."""
    job, watcher = job.anchored(Path.cwd()), watcher or Watcher()
    ending = _Ending(watcher)
    # The flow repeats the checks below, but only after the servers have taken seconds to start.
    if job.cluster == "slurm":
        in_this_job = allocation.run_id(job)  # This raises outside a Slurm allocation.
        run_id = in_this_job if run_id is None else run_id
    job.check_can_rewind(from_step)
    if run_id is not None:
        check_run_id(run_id)
    (storage := Store(job.storage, job.storage_options)).probe()
    if run_id is not None:
        refuse_if_seen_alive(storage, run_id)
        run = load(folder := storage.at(run_id)) if job.lacking_secrets else None
        if run and run.status != Status.FINISHED:  # A finished run may need no secrets.
            secrets.check_supplied(job.with_secrets(secrets.gather(job, folder, {})))
    if job.start_from and "/" not in job.start_from:  # Checking a folder would read it twice.
        origin_for(storage, job, load(storage.at(run_id)) if run_id else None)

    with ExitStack() as stack:
        stack.enter_context(handling_signals(signal.default_int_handler))
        stack.callback(watchers.reset, watchers.set((watcher, ending)))
        if job.cluster == "local":
            stack.callback(ray_head.start_early(job))
        stack.callback(ending.forget)
        watcher.waiting("Prefect")
        _start_prefect()
        from prefect.exceptions import PrefectSignal

        try:
            return _run_flow(job, run_id, from_step, retrain)
        # Prefect raises a signal if a new controller has already marked this flow run Crashed.
        except (Exception, KeyboardInterrupt, PrefectSignal) as error:
            if ending.run is None:
                raise
            watcher.say(f"Prefect has not heard how the run ended: {str(error) or 'Ctrl-C'}")
            return ending.run


def _start_prefect() -> None:
    """Start a throwaway Prefect server as early as possible, if there is no other server."""
    if prefect_server.announced():
        return
    home = prefect_server.home()
    sources = [home / "profiles.toml", *map(Path, (".env", "prefect.toml", "pyproject.toml"))]
    may_name_one = any(s.is_file() and b"url" in s.read_bytes().lower() for s in sources)
    if not os.environ.get("PREFECT_API_URL") and not may_name_one:
        # Nothing can name a server, so do not wait a second for Prefect's settings to import.
        prefect_server.throwaway()
    from prefect.settings import get_current_settings

    if not get_current_settings().api.url:
        prefect_server.throwaway()


def _run_flow(job: Job, run_id: str | None, from_step: int | None, retrain: bool) -> Run | None:
    gc.disable()  # Garbage collection would take a third of the time of these imports.
    from relight import flows
    from relight.flows.server import check_server

    flow: Any = flows.retrain if retrain else flows.sweep if job.sweep else flows.train
    gc.freeze()
    gc.enable()
    quieten_prefect()
    check_server()
    state = flow(job, run_id, *([] if from_step is None else [from_step]), return_state=True)
    result = state.result(raise_on_failure=False)
    if isinstance(result, Refused) and state.is_cancelled():
        raise KeyboardInterrupt
    run = getattr(result, "run", result)
    if isinstance(run, BaseException):
        raise run
    assert run is None or isinstance(run, Run)
    return run
