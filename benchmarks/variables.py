"""What keeping a loop's variables adds to a step, and what checking a restore costs."""

import time
import timeit
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from unittest import mock

import numpy as np
import torch
from torch import nn

import relight
from benchmarks.figures import Figure
from benchmarks.sitting import Sitting
from relight.training import session
from relight.training.state import checksums
from relight.training.state.fingerprints import fingerprint
from relight.training.state.variables.variables import Variables

STEPS = 300


class Recording(session.Session):
    """Takes each step's record for a rescue, as a trainer does, and no checkpoint."""

    rescues = True


def variables(sitting: Sitting) -> Iterator[Figure]:
    size_mb = 16 if sitting.quick else 1024
    data = np.ones(size_mb * 2**17), torch.ones(size_mb * 2**18)
    cases = {
        f"{size_mb} MB array": (4, data[0]),
        f"{size_mb} MB tensor": (4, data[1]),
        "no data": (4, None),
        "no data, 300 modules": (150, None),
    }
    added: dict[str, list[float]] = {label: [] for label in cases}
    for _ in range(sitting.repeats):
        for label, (layers, dataset) in cases.items():
            with_them, without = (_boundary_s(layers, dataset, keeps) for keeps in (True, False))
            added[label].append((with_them - without) * 1e3)
    yield Figure("what variables add to a step", "ms", added).within(0, 0.2).at_most(1.2, "no data")

    state = dict(enumerate(data[1].chunk(64)))
    calls = {"its check": lambda: checksums.of(state), "one hash": lambda: fingerprint(data[1])}
    samples = {k: timeit.repeat(v, number=1, repeat=sitting.repeats) for k, v in calls.items()}
    yield Figure(f"a restore of {size_mb} MB", "s", samples).at_most(1.1, "one hash")


def _boundary_s(layers: int, dataset: object, keeps_variables: bool) -> float:
    """The median time from the end of one step's body to the start of the next."""
    with ExitStack() as stack:
        if not keeps_variables:
            stack.enter_context(mock.patch.object(Variables, "enter_loop", _forget))
        session.install(Recording())
        stack.callback(session.install, None)
        return median(_train(layers, dataset))


def _forget(variables: Variables, frame: object) -> None:
    variables.release()


def _train(layers: int, dataset: object) -> Iterator[float]:
    """Has a running sum, a best score, a window of losses, a prefetched batch and settings."""
    model = nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(2, 2), nn.Tanh())))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    config = {"lr": 0.01, "betas": (0.9, 0.99), "name": "run", "layers": layers}
    total, best, window, batch = 0.0, float("inf"), deque[float](maxlen=20), torch.randn(8, 2)
    ended_at = time.perf_counter()
    for step in relight.State(model=model, optimizer=optimizer).steps(STEPS):
        yield time.perf_counter() - ended_at
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        total, best, batch = total + loss.item(), min(best, loss.item()), torch.randn(8, 2)
        window.append(total / step * config["lr"])
        ended_at = time.perf_counter()
