"""Recognises a function that training has made again, exactly as the set-up made it.

A function cannot be stored, so binding a new one would make a resume inexact. But Transformers
makes a new `partial` and a new hook each time that activation checkpointing is switched back on,
which a trainer that generates text does in every step. A resumed set-up makes their equals.
"""

from collections.abc import Hashable
from functools import partial
from types import FunctionType
from typing import Any

from relight.training import torch_internals
from relight.training.state.variables import values


def recipe(value: Any) -> Hashable | None:
    """Return what a function was made from, or None if that does not settle what it does.

    A hook's handle, and a list of handles, stand for their hooks.
    """
    if type(value) is list and value and torch_internals.hook_of(value[0]):
        parts = tuple(_of_function(torch_internals.hook_of(each)) for each in value)
        return parts if all(parts) else None
    return _of_function(torch_internals.hook_of(value) or value)


def _of_function(value: Any) -> Hashable | None:
    if type(value) is partial:
        arguments = *value.args, *value.keywords.values()
        function = _of_function(value.func)
        if function and all(type(each) in values.SCALARS for each in arguments):
            return function, value.args, *value.keywords.items()
    elif type(value) is FunctionType:
        has_values = value.__closure__ or value.__defaults__ or value.__kwdefaults__
        return value if has_values else value.__code__
    return None
