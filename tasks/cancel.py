"""A request to end the run, from a signal, from storage or from Prefect."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Prefect follows its SIGTERM with SIGKILL after 30 s, and all of these must fit inside that.
STEP_GRACE_S = 15
UPLOAD_GRACE_S = 20
STORAGE_GRACE_S = 25

SIGNALS = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM", signal.SIGHUP: "SIGHUP"}


class Cancelled(Exception):
    """Leaves a wait that a cancel has made pointless."""


class Cancel:
    """Signals only raise a flag here, so that no clean-up is ever interrupted halfway."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.reason: str | None = None
        self._wake = wake
        self._at = math.inf

    def request(self, reason: str) -> None:
        if self.reason is None:
            self.reason, self._at = reason, time.monotonic()
        self._wake()

    def is_requested(self) -> bool:
        return self.reason is not None

    def older_than(self, seconds: float) -> bool:
        return time.monotonic() - self._at > seconds

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Take each of `SIGNALS` as a cancel. A second Ctrl-C gives up the last save."""

        def handle(number: int, frame: object) -> None:
            # Not within a second: `make` and the like pass on a Ctrl-C that we also got directly.
            if number == signal.SIGINT and self.older_than(1):
                self._at = min(self._at, time.monotonic() - UPLOAD_GRACE_S)
            self.request(SIGNALS[signal.Signals(number)])

        with handling_signals(handle):
            yield


@contextmanager
def handling_signals(handle: Callable[[int, Any], object]) -> Iterator[None]:
    """SIGINT is taken even where a script's `&` has it ignored. `nohup` is obeyed."""
    with keeping_handlers():
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, handle)
        yield


@contextmanager
def keeping_handlers() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
