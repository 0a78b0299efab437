"""The tasks around the attempts: claim the run, clean up, and finish it."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from prefect.runtime import flow_run

from relight.schema import history
from relight.schema.errors import Error, RelightError, Replaced, RunIsLive, StorageError
from relight.schema.events import Event
from relight.schema.job import Job
from relight.schema.job_check import check_job
from relight.schema.job_file import parse_job
from relight.schema.records import Claimed, Ended, Entry, Rewound
from relight.schema.run import CodeInfo, Run, Status, now
from relight.storage import checkpoints, fold, lease, models, outputs, paths
from relight.storage.log import Log
from relight.storage.turns import take_turn
from relight.tasks import restore_point
from relight.tasks.cancel import Cancelled
from relight.tasks.fleet import Fleet
from relight.tasks.owner import Owner
from relight.tasks.stage import mark, stage

HANDOVER_S = 120
"""How long a flow run that was started again waits for its earlier process to save and stop."""


class NothingToDo(Exception):
    """The run needs no owner: it is finished, or another retraining of its name is under way."""

    def __init__(self, reason: str, run: Run | None = None) -> None:
        super().__init__(reason)
        self.run = run


@stage("claim run")
def claim_run(
    owner: Owner, fleet: Fleet, flow: Literal["train", "retrain"], from_step: int | None
) -> NothingToDo | None:
    job = owner.job
    check_job(job)
    paths.check_run_id(owner.run_id)
    fleet.check()
    owner.open()

    code, code_before = CodeInfo(hash=fleet.code.hash), None

    def record(run: Run | None) -> Claimed:
        nonlocal code_before, from_step
        code_before = run and run.code
        if run and run.owner and run.owner.flow_run_id == flow_run.id:
            from_step = None  # this flow run has rewound already, before it was suspended
        changed = run is None or not _is_same(run, job)
        if from_step is not None:
            restore_point.check_step(owner.storage, run, from_step)
        elif run and _is_done(run, flow) and not changed:
            raise NothingToDo(f"{run.run_id} is FINISHED, and its job is unchanged.", run)
        model = None if run else models.read_model(owner.storage, job.name)
        owner.predecessor = run.trained_by if run and not run.ended_at else None
        return Claimed(
            owner=lease.this_process(flow=flow, flow_run_id=flow_run.id, lease_s=job.lease_s),
            job=json.loads(job.model_dump_json()) if changed else None,
            baseline_version=model.version if model else None,
            code=code,
        )

    try:
        if flow == "retrain" and (
            other := take_turn(owner.storage, job.name, owner.run_id, job.lease_s)
        ):
            raise NothingToDo(f"Skipped: {other}, a retraining of {job.name}, is still running.")
        log = _claim(owner, record)
    except NothingToDo as nothing:
        owner.say(str(nothing))
        mark("Skipped", str(nothing))
        return nothing
    owner.hold(log)
    owner.wait_for(None)
    if from_step is not None:
        log.append(Rewound(step=from_step))
    owner.tell("run_started")
    if code_before not in (None, code):
        owner.say("The code has changed since this run last trained. It goes on with today's.")
    return None


def _claim(owner: Owner, record: Callable[[Run | None], Claimed]) -> Log:
    deadline, is_handover = time.monotonic() + HANDOVER_S, False

    def waiting(what: str) -> None:
        owner.wait_for("this flow run's earlier process to save and stop" if is_handover else what)

    while True:
        try:
            cancelled = owner.cancel.is_requested
            return lease.claim(
                owner.storage, owner.run_id, record, waiting=waiting, cancelled=cancelled
            )
        except RunIsLive:
            holder = fold.existing(owner.storage, owner.run_id).owner
            is_handover = holder is not None and holder.flow_run_id == flow_run.id
            if not is_handover or time.monotonic() > deadline:
                raise


def ending_for(error: Exception) -> Ended:
    """Only a bug of ours, or a new owner, makes a run CRASHED."""
    match error:
        case Cancelled():
            return Ended(status=Status.ABORTED)
        case Replaced():
            return Ended(status=Status.CRASHED, error=Error("Replaced", str(error), "owner"))
        case RelightError():
            kind: Literal["storage", "final"] = (
                "storage" if isinstance(error, StorageError) else "final"
            )
            return Ended(status=Status.ERRORED, error=Error(type(error).__name__, str(error), kind))
    return Ended(status=Status.CRASHED, error=Error.of(error, "bug"))


@stage("clean up: workers")
def release_workers(owner: Owner, fleet: Fleet) -> None:
    owner.wait_for(None)
    try:
        fleet.close()
    except Exception as error:  # Ray frees the rest when this process leaves
        owner.warn(f"Ray did not release everything: {error}")


@stage("clean up: storage")
def tidy_storage(owner: Owner, ending: Ended) -> None:
    if ending.error and ending.error.kind in ("storage", "owner"):
        owner.log.store = owner.log.store.within(5)  # it has had its time already
    with suppress(Replaced):
        try:
            checkpoints.trim(owner.log, owner.job.checkpoint)
            checkpoints.sweep(owner.log)
            # In any other case a node may still be storing its files.
            if ending.status == Status.FINISHED and not owner.log.run.unstored:
                outputs.sweep(owner.log.store)
        except StorageError as error:
            owner.warn(f"Leftover files stay until the next resume or delete: {error}")


@stage("finish run")
def finish_run(owner: Owner, ending: Ended) -> Run:
    # Callbacks hear of the end before it is stored, as their error can still change it.
    owner.callbacks.drain()
    ending = _unless_a_callback_failed(owner, ending)
    owner.callbacks.add(Event("run_ended", _as_if(owner.log.run, ending), error=ending.error))
    owner.callbacks.drain()
    ending = _unless_a_callback_failed(owner, ending)
    owner.journal.close()
    try:
        run = owner.log.append(ending)
    except Replaced as error:
        run = _as_if(owner.log.run, ending_for(error))
    except StorageError as error:
        owner.say(f"The run's end could not be stored, so it will read as CRASHED: {error}")
        run = _as_if(owner.log.run, ending if ending.error else ending_for(error))
    owner.tell_watchers(Event("run_ended", run, error=run.error))
    return run


def _unless_a_callback_failed(owner: Owner, ending: Ended) -> Ended:
    if ending.status != Status.FINISHED:
        owner.log_callback_error()
    elif error := owner.callbacks.take_error():
        return Ended(status=Status.ERRORED, error=error)
    return ending


def _as_if(run: Run, ending: Ended) -> Run:
    return history.apply(run, Entry(term=run.term, nonce="", at=now(), record=ending))


def _is_done(run: Run, flow: str) -> bool:
    return run.status == Status.FINISHED and (flow == "train" or run.promotion is not None)


def _is_same(run: Run, job: Job) -> bool:
    """Through the model, so that a field added since the run was stored is no change."""
    with suppress(RelightError):
        recorded, given = (json.loads(j.model_dump_json()) for j in (parse_job(run.job), job))
        return json.dumps(recorded, sort_keys=True) == json.dumps(given, sort_keys=True)
    return False
