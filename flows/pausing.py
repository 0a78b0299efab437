"""What a flow does after Pause or Suspend in Prefect's UI has made its run save and stop."""

import time
from contextlib import suppress
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.objects import State
from prefect.exceptions import ObjectNotFound, Pause
from prefect.runtime import flow_run

from relight import bounds
from relight.runtime.controller.cancel import Cancel


def leave_if_suspended(paused: State[object]) -> None:
    """Exit the flow, setting no state, if it was suspended: Prefect resumes it in a new process."""
    if not paused.is_paused() or paused.state_details.pause_reschedule:
        raise Pause(state=paused)


def is_resumed(cancel: Cancel) -> bool:
    """Wait for Resume. Return False if the flow run is cancelled, or its pause times out."""
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        while not cancel.is_requested():
            with suppress(httpx.HTTPError):  # Keep waiting while the server restarts.
                state = client.read_flow_run(UUID(flow_run.id)).state
                if state and not state.is_paused():
                    return state.is_running()
            time.sleep(bounds.CANCEL_POLL_S)
    return False
