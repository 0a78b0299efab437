"""Tells the part for one torch object about the other objects in its `State`.

An optimizer needs the modules' names for its parameters, and a scheduler needs the other schedulers
of its optimizer.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from relight.training.state.parts import wrappers
from relight.training.state.parts.schedules import Schedule

DEPTH, WIDTH = 3, 100
"""How far into an object an optimizer is looked for. The object may hold a whole dataset."""


class Neighbours:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._modules = {k: v for k, v in objects.items() if isinstance(v, torch.nn.Module)}
        self.averaged = [p for each in self._modules.values() for p in wrappers.averaged(each)]
        self.schedules: list[Schedule] = []
        self._given = {id(wrappers.unprepared(each)) for each in objects.values()}

    def schedule(self, name: str, scheduler: Any) -> Schedule:
        self.schedules.append(schedule := Schedule(name, scheduler))
        return schedule

    def inside(self, name: str, target: Any) -> dict[str, Any]:
        """Return the optimizers and schedulers within an object, except those given to `State`."""
        found = {id(each): (key, each) for key, each in _held(name, target, DEPTH)}
        return dict(each for identity, each in found.items() if identity not in self._given)

    def named_parameters(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{wrappers.plain_key(key)}": parameter
            for name, module in self._modules.items()
            for key, parameter in wrappers.unwrapped(module).named_parameters()
        }


def _held(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value := wrappers.unprepared(value), torch.optim.Optimizer | LRScheduler):
        yield path, value
    elif depth and not isinstance(value, torch.nn.Module | type | ModuleType):
        if type(value) in (list, tuple):
            value = dict(enumerate(value[:WIDTH]))
        items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for key, each in islice(items.items(), WIDTH):
            yield from _held(f"{path}.{key}", each, depth - 1)
