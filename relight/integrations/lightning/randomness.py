"""Saves and restores the random generators that decide which batches a loader gives.

Besides a rank's global generators, these are the ones that a dataset, a sampler or a transform
holds. Those in a loader's worker processes cannot be saved, so `WorkerWatch` detects their use.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from relight.integrations.lightning.inexact import digest
from relight.integrations.lightning.internals import BACK_REFERENCES
from relight.training.state.parts.adapters import adapted

CpuStates = tuple[Any, Any, torch.Tensor]
"""The global generators of Python, NumPy and torch, in the form that is quickest to swap."""

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
SEARCH_DEPTH = 7
"""Enough levels to reach `loaders[0].dataset.dataset.transform.transforms[0].generator`."""
MAX_ITEMS = 64
"""A list or dict with more items is assumed to hold data, and is not searched for generators."""


def cpu_states() -> CpuStates:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_cpu_states(states: CpuStates) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def forked(epoch: int) -> CpuStates:
    """Derive separate generators for one epoch's data, leaving the global ones unchanged.

    Two ranks whose global generators are equal get equal results.
    """
    before = cpu_states()
    random.seed(f"{random.random()}/{epoch}")
    np.random.seed([np.random.randint(2**31), epoch])
    torch.default_generator.manual_seed(int(torch.randint(2**31, (), device="cpu")) + epoch)
    states = cpu_states()
    set_cpu_states(before)
    return states


def capture_own(root: object, depth: int = SEARCH_DEPTH) -> dict[str, Any]:
    """Return the state of each generator and `epoch` counter that is reachable from `root`."""
    states = ((path, _state(found)) for path, found in _reachable(root, depth))
    return {path: state for path, state in states if state is not None}


def restore_own(root: object, states: dict[str, Any], depth: int = SEARCH_DEPTH) -> None:
    for path, found in _reachable(root, depth):
        if type(state := states.get(path)) is int:
            _attributes(found)["epoch"] = state
        elif state is not None and type(found) in GENERATORS:
            adapted(found).load_state_dict(state)


def _state(value: object) -> Any:
    if type(value) in GENERATORS:
        return adapted(value).state_dict()
    return epoch if type(epoch := _attributes(value).get("epoch")) is int else None


def _reachable(root: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield each object within `depth` levels of `root` once, with its shortest path."""
    queue, seen = [("", root, depth)], {id(root)}
    for path, value, levels in queue:
        yield path, value
        children: Any = _attributes(value)
        if type(value) in (list, tuple, dict) and len(value) <= MAX_ITEMS:
            children = value if isinstance(value, dict) else dict(enumerate(value))
        for name, child in list(children.items()) if levels else ():
            if id(child) not in seen and name not in BACK_REFERENCES:
                seen.add(id(child))
                queue.append((f"{path}.{name}", child, levels - 1))


def _attributes(value: object) -> dict[str, Any]:
    return {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})


class WorkerWatch:
    """Detects whether loader workers draw random numbers, which no loader's state records."""

    def __init__(self) -> None:
        self.has_drawn = torch.tensor(False, device="cpu")

    @contextmanager
    def starting_workers(self, loaders: Sequence[object]) -> Iterator[None]:
        """Watch the loader workers that start within the block, then undo the loaders' patches."""
        with ExitStack() as stack:
            for loader in loaders:
                if isinstance(loader, DataLoader) and loader.num_workers:
                    collate, init = loader.collate_fn, loader.worker_init_fn
                    stack.callback(vars(loader).update, collate_fn=collate, worker_init_fn=init)
                    watcher = _Watcher(collate, init, self.has_drawn.share_memory_())
                    loader.collate_fn, loader.worker_init_fn = watcher.collate, watcher.start
            yield


class _Watcher:
    """Runs in a loader worker, and checks after each batch whether its generators have advanced."""

    def __init__(
        self, collate: Callable[[Any], Any], init: Callable[[int], None] | None, flag: torch.Tensor
    ) -> None:
        self._collate, self._init, self._has_drawn = collate, init, flag

    def start(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        dataset = getattr(get_worker_info(), "dataset", None)
        # A dataset with a state is trusted to keep its own generators in it.
        found = _reachable(None if hasattr(dataset, "state_dict") else dataset, SEARCH_DEPTH)
        self._own = [value for _, value in found if _state(value) is not None]
        self._at_start = self._generators()

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if not self._has_drawn and self._generators() != self._at_start:
            self._has_drawn.fill_(True)
        return batch

    def _generators(self) -> int | None:
        return digest([cpu_states(), *map(_state, self._own)])
