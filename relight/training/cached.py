"""`cached`: keeps a set-up function's result in the node's memory, for the next attempt."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from relight.training.session import current

P = ParamSpec("P")
R = TypeVar("R")


def cached(function: Callable[P, R]) -> Callable[P, R]:
    """Run the function once on each node for each set of arguments, across attempts.

    What the function reads from its closure, its object or its module counts as an argument. Arrays
    and tensors in its result are mapped copy-on-write. Under plain `python` it is a plain call.
    """

    named = function.func if isinstance(function, functools.partial) else function
    name = getattr(named, "__qualname__", type(named).__qualname__)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        given = inspect.signature(function).bind(*args, **kwargs)
        given.apply_defaults()
        inputs = {"the function": function, **given.arguments}
        return current().cached(name, inputs, lambda: function(*args, **kwargs))

    return call
