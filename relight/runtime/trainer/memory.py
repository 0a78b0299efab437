"""Finds how much memory this process may use, which in a container is less than the machine has."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path("/")


class _Names(NamedTuple):
    """What one version of cgroups calls its files, and the page cache in `memory.stat`."""

    limit: str
    usage: str
    cache: tuple[str, str]


_V1 = _Names(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_V2 = _Names("memory.max", "memory.current", ("active_file", "inactive_file"))


def limit_bytes(root: Path = ROOT) -> int:
    """Return the lowest limit of this process's cgroups, or else the machine's memory."""
    limits = [int(psutil.virtual_memory().total)]
    for folder, names in _cgroups(root):
        with suppress(OSError, ValueError):  # the group is not mounted here, or it reads "max"
            limits.append(int((folder / names.limit).read_text()))
    return min(limits)


def available_bytes(root: Path = ROOT) -> int:
    """Return how much more may be used. The page cache counts as free, as the kernel frees it."""
    available = [int(psutil.virtual_memory().available)]
    for folder, names in _cgroups(root):
        with suppress(OSError, ValueError):
            limit, usage = (int((folder / name).read_text()) for name in (names.limit, names.usage))
            lines = map(str.split, (folder / "memory.stat").read_text().splitlines())
            available.append(limit - usage + sum(int(n) for key, n in lines if key in names.cache))
    return min(available)


def _cgroups(root: Path) -> Iterator[tuple[Path, _Names]]:
    """Yield the folders of our cgroups and their ancestors, which Slurm and Kubernetes limit."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield root / "sys/fs/cgroup" / folder, _V2
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / folder, _V1
