"""Tells the part for one torch object about the other objects in its `State`.

An optimizer needs the modules' names for its parameters, and a scheduler needs the other schedulers
of its optimizer.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from types import ModuleType
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from relight.training.state import shards
from relight.training.state.parts import wrappers
from relight.training.state.parts.schedules import Schedule
from relight.training.state.trees import Key, dotted, leaves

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

    def layouts(self, saved: Any, live: Any, optimizers: Iterable[Any]) -> Callable[[Key], Any]:
        """Return a function from a saved key to the live tensor that shows how to shard it.

        That is the tensor under the same key of the `live` state. State that only the first step
        makes, such as an optimizer's moments, has none. It follows a parameter of its shape: the
        one whose name or index is in the key, or else the first.
        """
        named = {k.partition(".")[2]: v for k, v in self.named_parameters().items()}
        lists = [[p for g in each.param_groups for p in g["params"]] for each in optimizers]
        lists.append(list(named.values()))
        stored, found = dict(leaves(saved)), dict(leaves(live))

        def layout_of(key: Key) -> Any:
            if torch.is_tensor(found.get(key)) or not isinstance(stored[key], shards.Stored):
                return found.get(key)
            text = f".{wrappers.plain_key(dotted(key))}."
            by_name = (named[name] for name in sorted(named, key=len)[::-1] if f".{name}." in text)
            by_index = (p for i in key if type(i) is int for each in lists for p in each[i : i + 1])
            candidates = chain(by_name, by_index, *lists)
            like = next((p for p in candidates if p.shape == stored[key].outline.shape), None)
            return None if like is None else torch.empty_like(like)  # it may be filled in place

        return layout_of

    def named_parameters(self) -> dict[str, torch.Tensor]:
        for module in self._modules.values():
            wrappers.reshard(module)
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
