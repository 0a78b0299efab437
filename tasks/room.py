"""The room on one node, counted the way that Ray counts it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

UNIT = 10_000
"""Ray counts in ten-thousandths, so that ten shares of 0.1 fit in 1."""

DEVICES = frozenset({"GPU", "HPU", "NPU", "RBLN", "TPU", "neuron_cores"})
"""Resources of which Ray takes a fraction from one device only."""

Need = tuple[tuple[str, int], ...]
"""One worker's demand in units, sorted by name, so that equal demands compare equal."""


def units(amount: float) -> int:
    return int(amount * UNIT + 1e-6)


def need_of(demand: Mapping[str, float]) -> Need:
    return tuple(sorted((name, max(units(n), 1)) for name, n in demand.items() if n > 0))


@dataclass(frozen=True, slots=True)
class Room:
    pools: Mapping[str, tuple[int, ...]]
    """The free units of each resource: one pool for each device, or else one in all."""

    @classmethod
    def of(cls, free: Mapping[str, float]) -> Room:
        return cls({name: _pools(name, units(n)) for name, n in sorted(free.items()) if n > 0})

    def free(self, name: str) -> int:
        return sum(self.pools.get(name, ()))

    def seats(self, need: Need, at_most: int) -> int:
        """How many workers with this need fit."""
        for name, amount in need:
            pieces, size = _pieces(name, amount)
            at_most = min(at_most, sum(p // size for p in self.pools.get(name, ())) // pieces)
        return at_most

    def less(self, need: Need, workers: int = 1) -> Room:
        """The room that is left once these workers, which must fit, are seated."""
        left = dict(self.pools)
        for name, amount in need:
            pieces, size = _pieces(name, amount)
            pieces *= workers
            pools = []
            for pool in sorted(left[name]):  # the fullest device first, to keep whole ones whole
                taken = min(pool // size, pieces)
                pieces -= taken
                pools.append(pool - taken * size)
            left[name] = tuple(pools)
        return Room(left)


def _pools(name: str, amount: int) -> tuple[int, ...]:
    return (UNIT,) * (amount // UNIT) + (amount % UNIT,) if name in DEVICES else (amount,)


def _pieces(name: str, amount: int) -> tuple[int, int]:
    """Into how many pieces an amount falls, and the size of each."""
    return (-(-amount // UNIT), UNIT) if name in DEVICES and amount > UNIT else (1, amount)
