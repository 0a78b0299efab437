"""Finds how much memory this process may use, which in a container is less than the machine has."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def limit_bytes(root: Path = Path("/")) -> int:
    """Return the lowest limit of this process's cgroups, or else the machine's memory."""
    limits = [int(psutil.virtual_memory().total)]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # the group is not mounted here, or it reads "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """Yield the limit files of our cgroups and their ancestors, which Slurm and Kubernetes set."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield root / "sys/fs/cgroup" / folder / "memory.max"
            elif "memory" in controllers.split(","):  # version 1
                yield root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes"
