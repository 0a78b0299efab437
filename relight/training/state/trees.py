"""Walks the nested dicts, lists, tuples and deques of a state dict."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

Key = tuple[Any, ...]
"""The dict keys and list indices that lead from the root to a leaf."""

DICTS = (dict, OrderedDict, Counter, defaultdict)


def leaves(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if type(tree) in DICTS:
        for name, value in tree.items():
            yield from leaves(value, (*key, name))
    elif type(tree) in (list, tuple, deque):
        for index, value in enumerate(tree):
            yield from leaves(value, (*key, index))
    else:
        yield key, tree


def mapped(tree: Any, change: Callable[[Key, Any], Any], key: Key = ()) -> Any:
    """Return a copy of the tree with `change(key, leaf)` in place of each leaf."""
    if type(tree) in DICTS:
        result = copy.copy(tree)  # keeps the versions that a module notes on its state dict
        for name, value in tree.items():
            result[name] = mapped(value, change, (*key, name))
        return result
    if type(tree) in (list, tuple, deque):
        items = (mapped(value, change, (*key, index)) for index, value in enumerate(tree))
        return deque(items, tree.maxlen) if type(tree) is deque else type(tree)(items)
    return change(key, tree)


def dotted(key: Key) -> str:
    return ".".join(map(str, key))
