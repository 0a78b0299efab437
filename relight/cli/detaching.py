"""`--detach`: lets a run go on in the background, once it is sure to have begun."""

import os
import signal
import sys

from relight.cli.exit_code import ExitCode
from relight.cli.views.terminal import harmless
from relight.run.events import Event
from relight.runtime.controller.reporter import Watcher


class Detached(Watcher):
    """Watches the run in the child, which keeps the terminal for refusals until it has claimed."""

    def __init__(self, parent_fd: int) -> None:
        self._parent_fd: int | None = parent_fd

    def event(self, event: Event) -> None:
        if event.kind == "run_started":
            self.let_parent_go(event.run_id)

    def say(self, text: str) -> None:
        print(harmless(text), file=sys.stderr)

    def let_parent_go(self, run_id: str) -> None:
        if self._parent_fd is not None:
            _discard(1, 2)
            with open(self._parent_fd, "wb") as parent:
                parent.write(run_id.encode())
            self._parent_fd = None


def detach() -> Detached:
    """Returns in a new process, in a session of its own. The caller's prints the id and exits.

    It forks, so call it before anything has started a thread or opened storage.
    """
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.close(reading)
        os.setsid()
        _discard(0)
        os.dup2(2, 1)  # the id is all that `$(relight run --detach …)` gets
        return Detached(writing)
    os.close(writing)
    signal.signal(signal.SIGINT, lambda *_: os.kill(child, signal.SIGINT))
    with open(reading, "rb") as answer:
        run_id = answer.read().decode()
    if not run_id:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        raise SystemExit(code if code >= 0 else ExitCode.CRASHED)
    print(run_id)
    raise SystemExit(ExitCode.OK)


def _discard(*fds: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(null, fd)
    os.close(null)
