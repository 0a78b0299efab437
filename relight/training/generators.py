"""Captures, restores and seeds the global random generators of Python, NumPy and torch.

`State` saves their states with each checkpoint, and the loaders seed them or put them back.
`capture` and `seed` skip a library that the program has not imported.
"""

import hashlib
import importlib
import itertools
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

Generators = dict[str, Any]
"""The generators' states as JSON values, keyed by library. `seeded` gives a seed in their place."""


def capture() -> Generators:
    states: Generators = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        kind, key, *position = numpy.random.get_state()
        states["numpy"] = [kind, key.tolist(), *position]
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().tolist()
        if torch.cuda.is_initialized():
            states["cuda"] = torch.cuda.get_rng_state().tolist()
    return states


def seeded(key: str) -> Generators:
    """Return a value that makes `restore` call `seed(key)`. The generators are not touched now."""
    return {"seed": key}


def after_step(seed: int, step: int, rank: int) -> str:
    """Return the seed key for what a program with `steps(seed=...)` draws between two loops."""
    return f"{seed}/after {step}/{rank}"


def restore(states: Generators) -> None:
    if "seed" in states:
        seed(states["seed"])
        return
    version, words, gauss = states["python"]
    random.setstate((version, tuple(words), gauss))
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(tuple(states["numpy"]))
    if "torch" in states:
        import torch

        torch.set_rng_state(torch.tensor(states["torch"], dtype=torch.uint8, device="cpu"))
        if "cuda" in states and torch.cuda.is_available():
            torch.cuda.set_rng_state(torch.tensor(states["cuda"], dtype=torch.uint8, device="cpu"))


def seed(key: str) -> None:
    seed_cpu(key)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        torch.cuda.manual_seed(_seed_for(key, "cuda"))


def seed_cpu(key: str) -> None:
    # All three are Mersenne Twisters: given one seed, they would draw related numbers.
    random.seed(_seed_for(key, "python"))
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(_seed_for(key, "numpy"))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(_seed_for(key, "torch"))


@contextmanager
def preserved() -> Iterator[None]:
    """Restore the CPU's global generators to their present states when the block ends."""
    import numpy
    import torch

    states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])


class SideStream:
    """A reusable context in which the CPU's global generators draw from a separate sequence.

    Each sequence is seeded from its generator's state when this object is made, so a library that
    the program has seeded stays repeatable.
    """

    def __init__(self) -> None:
        self._accessors: list[Any] = [(random.getstate, random.setstate, random.seed)]
        if numpy := sys.modules.get("numpy"):
            self._accessors += [(numpy.random.get_state, numpy.random.set_state, numpy.random.seed)]
        if torch := sys.modules.get("torch"):
            cpu = torch.default_generator
            self._accessors += [(cpu.get_state, cpu.set_state, cpu.manual_seed)]
        self._others = [get() for get, _, _ in self._accessors]
        for (_, _, seed_with), state in zip(self._accessors, capture().values(), strict=False):
            seed_with(_seed_for(str(state), "side stream"))
        self._swap()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        for index, (get, put, _) in enumerate(self._accessors):
            state, self._others[index] = self._others[index], get()
            put(state)


def held_by(value: Any, depth: int = 6) -> list[Any]:
    """Return the generators among an object's attributes, such as a dataset's transforms."""
    if isinstance(value, _generator_types()):
        return [value]
    if not depth or isinstance(value, type | ModuleType):
        return []
    inner = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    found = (held_by(each, depth - 1) for each in itertools.islice(inner, 100))
    return list(itertools.chain(*found))


def reseed(generator: Any, key: str) -> None:
    """Seed one generator object of Python, NumPy or torch from `key`."""
    number = _seed_for(key, "own")
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    else:
        getattr(generator, "manual_seed", generator.seed)(number)


def _generator_types() -> tuple[type, ...]:
    numpy, torch = importlib.import_module("numpy.random"), importlib.import_module("torch")
    return random.Random, numpy.Generator, numpy.RandomState, torch.Generator


def _seed_for(key: str, library: str) -> int:
    return int.from_bytes(hashlib.blake2s(f"{key}/{library}".encode(), digest_size=4).digest())
