"""Calls the job's callbacks with each event, in order, on a thread of their own.

The `Reporter` adds the events. An exception in a callback is kept until the controller's loop takes
it, and then fails the attempt.
"""

import queue
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from relight import bounds
from relight.errors import Error, JobError
from relight.job.model import Job
from relight.run.events import Event
from relight.runtime.trainer import exceptions, user_code
from relight.storage.threads import background

MAX_BACKLOG = 10_000


class Callbacks:
    def __init__(self, job: Job, cancelled: Callable[[], bool]) -> None:
        self._functions = [(name, _load(name, job)) for name in job.callbacks]
        self._cancelled = cancelled
        self._events: queue.Queue[Event | None] = queue.Queue()
        self._errors: list[Error] = []
        self._calling: tuple[str, float] | None = None
        self._stuck = False
        if self._functions:
            background(self._call_all)

    def add(self, event: Event) -> None:
        """Queue an event. This blocks only while more than `MAX_BACKLOG` events are queued."""
        if self._functions and not self._stuck:
            self._events.put(event)
            self._wait(MAX_BACKLOG)

    def drain(self) -> None:
        """Wait until every queued event is handled, a callback hangs, or the run is cancelled."""
        self._wait(0)

    def take_error(self) -> Error | None:
        """Return the first error since the last call, and forget the others."""
        errors, self._errors = self._errors, []
        return errors[0] if errors else None

    def close(self) -> None:
        self._events.put(None)

    def _wait(self, backlog: int) -> None:
        while self._events.unfinished_tasks > backlog and not self._stuck and not self._cancelled():
            if (calling := self._calling) and time.monotonic() - calling[1] > bounds.CALLBACK_S:
                self._stuck = True
                message = f"callback {calling[0]} did not return within {bounds.CALLBACK_S} s"
                self._errors.append(Error("ControllerError", message, "final"))
            time.sleep(0.005)

    def _call_all(self) -> None:
        while event := self._events.get():
            for name, function in self._functions:
                self._calling = name, time.monotonic()
                try:
                    function(event)
                except BaseException as exception:
                    if not self._errors:
                        self._errors.append(_callback_error(name, event, exception))
            self._calling = None
            self._events.task_done()


def _callback_error(name: str, event: Event, exception: BaseException) -> Error:
    assert exception.__traceback__
    error = Error.of(exception.with_traceback(exception.__traceback__.tb_next), "controller")
    message = f"callback {name} raised {error.type} on {event.kind}: {error.message}"
    return replace(error, type="ControllerError", message=message)


def _load(name: str, job: Job) -> Callable[[Event], Any]:
    try:
        return user_code.load(name, job.working_dir or "")
    except (Exception, SystemExit) as exception:
        error = exceptions.describe(exception)
        raise JobError(f"callbacks: {name} cannot be loaded: {error}") from None
