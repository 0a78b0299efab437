"""Bounds the wait, at exit, for the logs and events that Prefect's client has yet to send.

With its server down it would spend seconds on each of them. This needs private parts of Prefect.
"""

import threading

from prefect._internal.concurrency import services

FLUSH_S = 5


def bound_exit() -> None:
    """Call it after the flow's work: these handlers run last in, first out."""
    threading._register_atexit(_flush_or_drop)  # type: ignore[attr-defined]


def _flush_or_drop() -> None:
    services._QueueServiceBase.drain_all(timeout=FLUSH_S)
    for service in list(services._active_services):
        if service._loop and service._done_event and not service._loop.is_closed():
            service._loop.call_soon_threadsafe(service._done_event.set)
