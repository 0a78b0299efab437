"""Counts this machine's GPUs and cores, for a job that asks for one worker on each."""

import os
from glob import glob
from importlib.util import find_spec

_GPU_FILES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg")


def gpus() -> int:
    if not (any(map(glob, _GPU_FILES)) and find_spec("torch")):  # torch takes seconds to import
        return 0
    import torch

    return torch.cuda.device_count()


def cores() -> int:
    return len(os.sched_getaffinity(0))


def workers_for(word: str) -> int:
    """Return the number of workers that `gpu`, `cpu` or `auto` stands for, as in torchrun."""
    if word == "gpu" and not gpus():
        raise ValueError("this machine has no GPU to count: give a number")
    return cores() if word == "cpu" else gpus() or cores()
