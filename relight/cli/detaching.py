"""`--detach`: moves a run to the background.

The command forks, and the child becomes the run's controller. The parent waits until the child has
claimed the run, so that a refusal still reaches the terminal and sets the exit code.
"""

import os
import signal
import sys

from relight.cli.exit_code import ExitCode
from relight.cli.views.terminal import harmless
from relight.run.events import Event
from relight.runtime.controller.reporter import Watcher


class Detached(Watcher):
    """Watches the run in the child process, and releases the parent once the run is claimed."""

    def __init__(self, parent_fd: int) -> None:
        self._parent_fd: int | None = parent_fd

    def event(self, event: Event) -> None:
        if event.kind == "run_started":
            self.let_parent_go(event.run_id)

    def say(self, text: str) -> None:
        print(harmless(text), file=sys.stderr)

    def let_parent_go(self, run_id: str) -> None:
        """Stop writing to the terminal, and send the run's id to the parent, which then exits."""
        if self._parent_fd is not None:
            _discard(1, 2)
            with open(self._parent_fd, "wb") as parent:
                parent.write(run_id.encode())
            self._parent_fd = None


def detach() -> Detached:
    """Fork, and return in the child, in a new session. The parent prints the run's id and exits.

    Call this before anything has started a thread or opened storage.
    """
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.close(reading)
        os.setsid()
        _discard(0)
        os.dup2(2, 1)  # `$(relight run --detach …)` must capture only the run's id.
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
