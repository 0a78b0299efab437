"""Finds attributes that training changes and that no checkpoint holds, so that a save can warn.

It watches the attributes that the user has added to the Trainer or to its state, and those of the
user's callbacks that are not an `ExportableState`.
"""

import dataclasses
import inspect
import numbers
import re
import sys
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

import numpy
import torch
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from relight.integrations.transformers.callbacks import named

SAMPLE = 16
"""The number of items of a container or a tensor that are compared."""


class Omissions:
    """Compares unsaved attributes with their first values. Create it once training is set up."""

    def __init__(self, trainer: Any) -> None:
        self._saved = {id(parameter) for parameter in trainer.model_wrapped.parameters()}
        fields = [field.name for field in dataclasses.fields(trainer.state)]
        self._watched: dict[str, tuple[object, Collection[str]]] = {
            type(trainer).__name__: (trainer, _library_attributes(trainer)),
            "trainer.state": (trainer.state, fields),
        } | {
            f"the callback {name}": (callback, ())
            for name, callback in named(trainer)
            if not isinstance(callback, ExportableState) and not _is_from_library(type(callback))
        }
        self._before = {name: self._samples(*each) for name, each in self._watched.items()}

    def problems(self) -> Iterator[str]:
        """Yield a warning for each object that has changed and has not been reported before."""
        for name, before in list(self._before.items()):
            now = self._samples(*self._watched[name])
            if changed := [key for key in now if now[key] != before.get(key)]:
                del self._before[name]
                yield (
                    f"a resume will lose {', '.join(changed)} of {name}. If training depends on "
                    "that, keep it in a callback that is an ExportableState."
                )

    def _samples(self, target: object, skipped: Collection[str]) -> dict[str, Any]:
        attributes = vars(target).items()
        return {key: self._sample(value, 2) for key, value in attributes if key not in skipped}

    def _sample(self, value: Any, depth: int) -> Any:
        """Return a cheap sample of the value, which is usually enough to show that it changed."""
        match value:
            case numbers.Number() | str():
                return repr(value)
            case numpy.ndarray():
                return repr(value.flat[:SAMPLE].tolist())
            case torch.Tensor() if id(value) not in self._saved and _is_dense(value):
                return repr(value.detach().flatten()[:SAMPLE].tolist())
            case torch.nn.Module():  # such as an average of the weights
                return self._sample(list(value.parameters()), depth)
            case dict() | list() | tuple() | set() | deque() if depth:
                items = value.values() if isinstance(value, dict) else value
                return len(value), [self._sample(i, depth - 1) for i in islice(items, SAMPLE)]
        return None


def _is_from_library(kind: type) -> bool:
    """Return whether a class is from Transformers or relight.

    Their callbacks that export no state only show or record progress, so they need no warning.
    """
    return kind.__module__.startswith(("transformers.", "relight.integrations."))


def _library_attributes(trainer: Trainer) -> set[str]:
    """Return the attributes that Transformers itself uses, which only its source text lists."""
    modules = [
        sys.modules[kind.__module__] for kind in filter(_is_from_library, type(trainer).mro())
    ]
    return set(re.findall(r"self\.(\w+)", "".join(map(inspect.getsource, modules))))


def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.layout == torch.strided and not tensor.is_meta
