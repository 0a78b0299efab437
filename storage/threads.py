"""Runs calls in parallel on daemon threads, for storage and for the rest of relight.

`ThreadPoolExecutor` is not used because it joins its threads at exit, so one call that is stuck on
a dead mount would keep the process alive for ever.
"""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from relight import bounds

T = TypeVar("T")
R = TypeVar("R")


_idle: list[SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


def spawn(call: Callable[[], R]) -> Future[R]:
    """Start the call at once, on an idle thread or else on a new one."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="relight", daemon=True).start()
    inbox.put(run)
    return future


def background(work: Callable[..., object], *arguments: object) -> Future[object]:
    """Start work whose result nobody may look at, and log its exception if it fails."""

    def run() -> object:
        try:
            return work(*arguments)
        except Exception:
            logging.getLogger("relight").exception("relight's own work has failed: %s", work)
            raise

    return spawn(run)


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            inbox.get(timeout=bounds.IDLE_THREAD_S)()
            _idle.append(inbox)
        except Empty:
            with suppress(ValueError):  # `spawn` has just taken this thread, and a call is coming
                _idle.remove(inbox)
                return


def in_order(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Yield results in order like `map`, but run up to `workers` calls ahead of the consumer."""
    if workers == 1:
        yield from map(function, items)
        return
    ahead: deque[Future[R]] = deque()
    for item in items:
        ahead.append(spawn(partial(function, item)))
        if len(ahead) == workers:
            yield ahead.popleft().result()
    while ahead:
        yield ahead.popleft().result()


def each(function: Callable[[T], object], items: Iterable[T], workers: int) -> None:
    """Call `function` on every item, on up to `workers` threads.

    After an error no more calls start, and the error is raised once the running calls have ended.
    """
    waiting = deque(items)
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                function(item)
            except BaseException as error:
                errors.append(error)

    others = [spawn(work) for _ in range(min(workers, len(waiting)) - 1)]
    work()
    for other in others:
        other.result()
    if errors:
        raise errors[0]
