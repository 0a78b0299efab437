"""Measures how much processor time background work, such as a save, takes away from training."""

from collections.abc import Callable

import psutil


def start_measuring(cpu_clock: Callable[[], float]) -> Callable[[], float]:
    """Return a function that gives the CPU seconds used since now, minus the node's idle time."""
    used_s, idle_s = cpu_clock(), psutil.cpu_times().idle
    return lambda: max(cpu_clock() - used_s - (psutil.cpu_times().idle - idle_s), 0)
