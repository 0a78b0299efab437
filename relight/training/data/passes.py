"""One pass of `State.batches` over a `DataLoader` or any other iterable.

A resume begins the pass again, with the generators as they were at its start, and skips the batches
that are done. That leads to the same place only if the pass does not depend on what training draws
meanwhile, so after its first batch it has random generators of its own.
"""

import collections
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from relight.training import generators


class Pass(Protocol):
    """What `Reader` needs of one pass over the data."""

    length: int | None
    samples_per_batch: int
    """The batch size summed over the ranks that share the data, or 0 if it is unknown."""
    order: int
    """A hash of the indices that have been yielded or skipped, or 0 if they are unknown."""

    def skip(self, count: int) -> None:
        """Begin the pass, and go past this many batches."""

    def __next__(self) -> Any: ...


class PlainPass:
    """A pass over any iterable. It skips batches by reading them and throwing them away."""

    samples_per_batch = order = 0

    def __init__(self, source: Iterable[Any], *, is_isolated: bool) -> None:
        self._source, self._is_isolated = source, is_isolated
        self._iterator: Iterator[Any] = iter(())
        self.length = length_of(source)

    def skip(self, count: int) -> None:
        self._iterator = iter(self._source)
        if self._is_isolated:
            self._iterator = isolated(self._iterator)
        collections.deque(itertools.islice(self._iterator, count), maxlen=0)

    def __next__(self) -> Any:
        return next(self._iterator)


def isolated(iterator: Iterator[Any]) -> Iterator[Any]:
    """Yield the items, and make all but the first with separate random generators.

    Most shuffles happen at the first item, so they have the order that they have in a plain loop.
    """
    taken = list(itertools.islice(iterator, 1))
    own = generators.SideStream()
    while taken:
        yield taken.pop()  # leave no reference here that would keep the batch alive
        with own:
            taken = list(itertools.islice(iterator, 1))


def length_of(source: Any) -> int | None:
    try:
        length = operator.length_hint(source, -1) if hasattr(source, "__len__") else -1
    except OverflowError:
        return None
    return length if length >= 0 else None
