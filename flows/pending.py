"""Looks after a submitted run until its flow run claims it.

Only Prefect knows what such a run waits for, and whether it can still start. `relight-recover` asks
Prefect every minute. `relight show` and `relight logs --follow` ask too, because `relight-recover`
itself cannot run while no Prefect runner or worker is up.
"""

from contextlib import suppress
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from relight import bounds
from relight.errors import Error, RelightError, RunIsLive
from relight.flows import runners
from relight.flows.server import configured_or_served
from relight.run.model import Run, Status, now
from relight.storage.managing.runs import close_pending
from relight.storage.runlog.heartbeat import note_waiting, read_beat
from relight.storage.store import Store


class Waits(NamedTuple):
    what: str


class Ends(NamedTuple):
    status: Status
    error: Error | None = None


def review(client: SyncPrefectClient, storage: Store, run: Run) -> bool:
    """Record what a PENDING run waits for. If it can never start, end it and return True."""
    store = storage.at(run.run_id)
    beat = read_beat(store, run.term)
    noted = beat.pulse.waiting_for if beat else None
    match _outlook(client, run, had_flow_run=noted is not None):
        case Waits(what) if what != noted:
            note_waiting(store, run.term, what)
        case Ends(status, error):
            with suppress(RunIsLive):  # The run was claimed or cancelled meanwhile.
                close_pending(storage, run, status, error)
                return True
    return False


def review_if_possible(storage: Store, run: Run) -> None:
    """Call `review`, unless this user has no Prefect server or may not write to the storage."""
    with configured_or_served(), suppress(httpx.HTTPError, RelightError):
        if get_current_settings().api.url:
            patience = {"timeout": bounds.PENDING_ASK_S}
            with get_client(httpx_settings=patience, sync_client=True) as client:
                review(client, storage, run)


def _outlook(client: SyncPrefectClient, run: Run, *, had_flow_run: bool) -> Waits | Ends | None:
    """Return what the run waits for or how it must end, or None if this server cannot tell."""
    assert run.submission and run.claimed_at
    key = filters.FlowRunFilterIdempotencyKey(any_=[run.submission.key])
    if found := client.read_flow_runs(flow_run_filter=filters.FlowRunFilter(idempotency_key=key)):
        return _outlook_of(client, found[0])
    # Runs in one storage may have been submitted to different servers.
    if not (run.submission.flow_id and _has_flow(client, run.submission.flow_id)):
        return None
    if had_flow_run:
        return _not_started("its flow run was deleted")
    return _not_started("`relight submit` died halfway") if _is_overdue(run.claimed_at) else None


def _outlook_of(client: SyncPrefectClient, flow_run: FlowRun) -> Waits | Ends:
    state = flow_run.state
    assert state
    if state.is_cancelled():
        return Ends(Status.ABORTED)
    if state.is_final():
        return _not_started(f"its flow run is {state.name}: {state.message}")
    if state.is_running():
        if _is_overdue(state.timestamp):
            return _not_started("its flow run began, and died before it could claim the run")
        return Waits("its flow run to claim it")
    try:
        deployment = flow_run.deployment_id and client.read_deployment(flow_run.deployment_id)
    except ObjectNotFound:
        deployment = None
    if not deployment:
        return _not_started("its deployment was deleted")
    lacking = runners.lacking(client, deployment)
    if lacking and state.is_pending() and _is_overdue(state.timestamp):
        return _not_started("the worker or runner that took its flow run is gone")
    return Waits(lacking or "its flow run to start")


def _has_flow(client: SyncPrefectClient, flow_id: str) -> bool:
    chosen = filters.FlowFilterId(any_=[UUID(flow_id)])
    return bool(client.read_flows(flow_filter=filters.FlowFilter(id=chosen)))


def _is_overdue(since: datetime) -> bool:
    return (now() - since).total_seconds() > bounds.UNCLAIMED_S


def _not_started(why: str) -> Ends:
    return Ends(Status.ERRORED, Error("NotStarted", why, "final"))
