"""What it costs a save to compare the ranks' replicas."""

import timeit
from collections.abc import Iterator

import torch

from benchmarks.figures import Figure
from benchmarks.sitting import Sitting
from relight.training.state.fingerprints import checksum

TENSOR_MB = 64


def replicas(sitting: Sitting) -> Iterator[Figure]:
    """Beside a copy into warm memory, which is the least that any save costs."""
    count = 1 if sitting.quick else 16
    tensors = [torch.randn(TENSOR_MB * 2**18) for _ in range(count)]
    copies = [tensor.clone() for tensor in tensors]
    calls = {
        "its checksum": lambda: checksum(tensors),
        "a copy": lambda: [copy.copy_(t) for copy, t in zip(copies, tensors, strict=True)],
    }
    samples = {k: timeit.repeat(v, number=1, repeat=sitting.repeats) for k, v in calls.items()}
    yield Figure(f"{count * TENSOR_MB} MB of state, on one thread", "s", samples)
