"""The Prefect state that matches how a run ended."""

from typing import Any
from uuid import UUID

from prefect import states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import State
from prefect.exceptions import ObjectNotFound

from relight.schema.errors import RunNotFinished
from relight.schema.run import Run, Status

_STATES = {
    Status.FINISHED: states.Completed,
    Status.ERRORED: states.Failed,
    Status.CRASHED: states.Crashed,
    Status.ABORTED: states.Cancelled,
}


def state_of(run: Run, **fields: Any) -> State[Any]:
    state: State[Any] = _STATES[run.status](message=str(RunNotFinished(run)), **fields)
    return state


def mark_replaced(client: SyncPrefectClient, flow_run_id: str) -> None:
    """A flow whose process was killed would stay Running for ever."""
    try:
        state = client.read_flow_run(UUID(flow_run_id)).state
    except ObjectNotFound:  # it ran on another server
        return
    if state and not state.is_final():
        message = "Its process died, and another has taken the run over."
        client.set_flow_run_state(UUID(flow_run_id), states.Crashed(message=message), force=True)
