"""Each use of a private part of Prefect, so that an upgrade has one file to check."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from prefect._flow_run_suspension import FlowRunSuspensionRequest
from prefect._internal import control_listener
from prefect._internal.concurrency import services
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.utilities import engine

from relight import bounds, python_internals

CLIENT_LOGGERS = ("prefect._internal.concurrency", "EventsWorker", "APILogWorker")
"""These print an error for each batch of logs or events that the server does not take."""


@contextmanager
def deferring() -> Iterator[None]:
    """Let a run save when the Prefect runner that started its process wants it to end.

    Before its SIGTERM a runner says why: to cancel the flow run, or to reschedule it. Prefect's
    engine agrees to that only while its own handler is installed, and a runner that reschedules
    kills a flow that has not agreed, before it can save.
    """
    with _deferring_termination(), _deferring_suspension():
        yield


@contextmanager
def _deferring_termination() -> Iterator[None]:
    """Pass the present SIGTERM handler off as Prefect's, and raise what that would at the end.

    The runner then sets the flow run's state alone. It does so seconds after this process has
    ended, which would undo a retry if the flow had set Cancelled first.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    prefects = engine._prefect_sigterm_handler
    vars(engine)["_prefect_sigterm_handler"] = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        engine._prefect_sigterm_handler = prefects
    if control_listener.get_intent():
        raise TerminationSignal(signal.SIGTERM)


@contextmanager
def _deferring_suspension() -> Iterator[None]:
    """Prefect leaves a suspended flow at its next task, which would be our save and clean-up."""
    context = FlowRunContext.get()
    assert context
    with context.model_copy(update={"flow_run_suspension_request": FlowRunSuspensionRequest()}):
        yield


@contextmanager
def new_subflows() -> Iterator[None]:
    """Give each flow that is called a new flow run.

    Prefect matches subflows to those of its parent's earlier tries by their order, which says
    nothing of which trial they were.
    """
    context = FlowRunContext.get()
    assert context
    with context.model_copy(update={"detached": True}):
        yield


def bound_exit() -> None:
    """Bound the wait, at exit, for the logs and events that Prefect's client has yet to send.

    With its server down it would spend seconds on each. Call this after the flow's work, since
    exit handlers run last in, first out.
    """
    python_internals.before_threads_are_joined(_flush_or_drop)


def _flush_or_drop() -> None:
    services._QueueServiceBase.drain_all(timeout=bounds.PREFECT_FLUSH_S)
    for service in list(services._active_services):
        if service._loop and service._done_event and not service._loop.is_closed():
            service._loop.call_soon_threadsafe(service._done_event.set)
