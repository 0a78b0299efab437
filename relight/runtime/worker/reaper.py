"""What a reaper does: it waits for its child, and then kills all of the child's descendants.

`fork_server.py` puts a reaper above each trainer, so that no process of one attempt, such as a data
loader's worker, is left in the next.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of every orphaned descendant, even of one that left our session."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def wait_or_kill(pid: int, until: Callable[[], object]) -> int | None:
    """Wait for the child, and return its exit code.

    If the blocking call `until` returns first, kill the child and return None.
    """
    ended, killed = threading.Event(), threading.Event()

    def kill() -> None:
        until()
        if not ended.is_set():
            killed.set()
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill, daemon=True).start()
    while (reaped := os.wait())[0] != pid:
        pass
    ended.set()
    code = os.waitstatus_to_exitcode(reaped[1])
    return None if killed.is_set() and code == -signal.SIGKILL else code


def kill_descendants() -> None:
    """Kill every descendant of this process, and return once none is left."""
    with suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.005)
