"""Undoes the nice 15 at which Ray runs workers, which lets other work starve the trainers."""

import os
from contextlib import suppress


def restore() -> int:
    """Give this Ray worker its raylet's priority, and return by how much it is still nicer.

    Only a privileged process may raise its priority. On Linux each thread has its own priority.
    """
    wanted = os.getpriority(os.PRIO_PROCESS, os.getppid())
    for thread in os.listdir("/proc/self/task"):
        with suppress(PermissionError, ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, int(thread), wanted)
    return os.getpriority(os.PRIO_PROCESS, os.getpid()) - wanted
