"""Warns of torch objects that change during training and that `State` was not given.

They are found among the garbage collector's objects after an attempt's first step, so it does not
matter where the program keeps them.
"""

import gc
import itertools
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.optim import lr_scheduler

from relight.training import torch_internals
from relight.training.data.loader import Batches
from relight.training.session import warn
from relight.training.state.fingerprints import fingerprint
from relight.training.state.parts.optimizers import OptimizerPart
from relight.training.state.parts.part import Part

LOADER_ITERATOR = torch_internals.loader_iterator_class()
KINDS = (
    torch.nn.Module,
    torch.optim.Optimizer,
    lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
    LOADER_ITERATOR,
)
DEPTH = 4
"""How many attributes and containers deep an object may hold what its state dict includes."""
ITEMS = 20
"""How many items of a container are looked at. A longer one is data."""
ADVICE = "Hand it to State, as in State(..., {}=...)"


class Omissions:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._suspects: list[tuple[weakref.ref[Any], Any]] = []
        self.said: set[str] = set()
        held = _held_by(parts)
        everything = gc.get_objects()
        # By type and not by isinstance, which would wake lazy modules and proxies.
        kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, KINDS)}
        found = [each for each in everything if type(each) in kinds]
        inner = {id(child) for each in found for child in _children(each)}
        for each in found:
            if id(each) not in held and id(each) not in inner:
                self._suspects.append((weakref.ref(each), _progress(each, held)))

    def check(self) -> None:
        """Warn of each omission that has not been named yet."""
        if set(self._problems()) - self.said:
            gc.collect()  # what the program has dropped is no omission
            for problem in sorted(set(self._problems()) - self.said):
                self.said.add(problem)
                warn(problem)

    def _problems(self) -> Iterator[str]:
        held = _held_by(self._parts)
        for reference, before in self._suspects:
            if (each := reference()) is not None and id(each) not in held:
                has_changed = _progress(each, held) != before
                if advice := _advice(each, has_changed, held):
                    is_loader = isinstance(each, LOADER_ITERATOR)
                    name = "DataLoader" if is_loader else type(each).__name__
                    yield f"a resume will not be exact: State does not keep the {name}. {advice}."
        for part in self._parts:
            if isinstance(part, OptimizerPart):
                trained = (each for each in part.parameters() if each.requires_grad)
                if loose := [each for each in trained if id(each) not in held]:
                    yield (
                        f"a resume will not be exact: {part.name} trains a parameter of shape "
                        f"{list(loose[0].shape)} that State does not keep. Hand State that "
                        "parameter, or its module."
                    )


def _advice(each: Any, has_changed: bool, held: set[int]) -> str | None:
    """How to keep the object, if a resume needs it."""
    match each:
        case torch.nn.Module() if has_changed:
            return ADVICE.format("module")
        case torch.optim.Optimizer() if any(each.state.values()):
            return ADVICE.format("optimizer")
        case lr_scheduler.LRScheduler():
            return ADVICE.format("scheduler")
        case torch.amp.GradScaler() if torch_internals.has_scaled(each):
            return ADVICE.format("scaler")
        case _ if isinstance(each, LOADER_ITERATOR) and has_changed and not _resumes(each, held):
            return (
                "It would start its epoch again: use relight.Sampler's loader(), or hand State "
                "a StatefulDataLoader of torchdata"
            )
    return None


def _resumes(iterator: Any, held: set[int]) -> bool:
    """Whether a resumed program would read on from where this loader's iterator stands."""
    dataset, sampler, workers, batches_yielded = torch_internals.loader_pass(iterator)
    in_this_process = id(dataset) in held and not workers
    is_a_whole_pass = batches_yielded == operator.length_hint(iterator, -1)
    return isinstance(dataset, Batches) or id(sampler) in held or in_this_process or is_a_whole_pass


def _progress(each: Any, held: set[int]) -> int | None:
    if isinstance(each, torch.nn.Module):
        tensors = (*each.parameters(), *each.buffers())
        return fingerprint([tensor for tensor in tensors if id(tensor) not in held])
    return torch_internals.batches_yielded(each)


def _children(each: Any) -> Iterable[Any]:
    """The objects that are named along with this one, and so need no warning of their own."""
    if isinstance(each, torch.nn.Module):
        return each.children() if torch_internals.is_constructed(each) else ()
    return torch_internals.inner_schedulers(each)


def _held_by(parts: Sequence[Part]) -> set[int]:
    """The ids of all that the parts are taken to save."""
    held: set[int] = set()

    def hold(value: Any, depth: int) -> None:
        held.add(id(value))
        if issubclass(type(value), torch.nn.Module):
            held.update(map(id, (*value.modules(), *value.parameters(), *value.buffers())))
        elif depth:
            for inner in _attributes(value):
                hold(inner, depth - 1)

    for part in parts:
        hold(part.target, DEPTH)
    return held


def _attributes(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, lr_scheduler.LRScheduler):
        return _children(value)  # and not its optimizer
    if issubclass(kind, torch.optim.Optimizer):
        return [getattr(value, "optimizer", None), getattr(value, "optim", None)]  # if it wraps one
    if issubclass(kind, dict | list | tuple):
        items = value.values() if issubclass(kind, dict) else value
        return itertools.islice(items, ITEMS)
    return () if issubclass(kind, type | ModuleType) else getattr(value, "__dict__", {}).values()
