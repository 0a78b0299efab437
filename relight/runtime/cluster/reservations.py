"""The placement groups that hold a run's resources, and what their names tell other runs."""

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from relight.errors import ClusterLost
from relight.runtime.cluster.connection import Driver

_NAME = re.compile(r"relight (?P<url>.+) (?P<term>\d+) (?P<queued>queued-)?\d+")
_POOL = re.compile(r"@\d+$")
"""The suffix that each of a sweep's pools adds to the sweep's URL. No run's id holds an @."""


@dataclass(frozen=True, slots=True)
class ReservationState:
    """What Ray says of a placement group."""

    id: str
    name: str
    is_placed: bool
    lacks_room: bool
    node: str | None


@dataclass(frozen=True, slots=True)
class Reservation:
    """One worker's resources. Each is a placement group, so that a resize keeps the others."""

    driver: Driver
    id: str

    def state(self) -> ReservationState:
        state: ReservationState = self.driver.call("reservation", self.id)
        return state

    def release(self) -> None:
        with suppress(ClusterLost):
            self.driver.call("release", self.id)


@dataclass(frozen=True, slots=True)
class Neighbours:
    """The ids of the other runs on the cluster."""

    holding: frozenset[str]
    queued: frozenset[str]
    """The runs that cannot start, for lack of room."""


class Reservations:
    """Makes one controller's reservations, and names them with its run's URL and its term."""

    def __init__(self, driver: Driver, run_url: str, term: int) -> None:
        self._driver, self._url, self._term = driver, run_url, term
        self._serials = itertools.count()

    def reserve(
        self, demand: Mapping[str, float], where: str | None, *, queued: bool = False
    ) -> Reservation:
        """Reserve resources. `queued` tells other runs that this run cannot start without them."""
        name = f"relight {self._url} {self._term} {'queued-' * queued}{next(self._serials)}"
        return Reservation(self._driver, self._driver.call("reserve", name, demand, where))

    def evict_earlier_owners(self) -> None:
        """Free what earlier controllers of this run hold. Ray does so only if they are dead."""
        for state, name in self._list_with_names():
            is_this_run = _POOL.sub("", name["url"]) == _POOL.sub("", self._url)
            if is_this_run and int(name["term"]) < self._term:
                Reservation(self._driver, state.id).release()

    def neighbours(self) -> Neighbours:
        holding, queued = set(), set()
        for state, name in self._list_with_names():
            run_id = name["url"].rpartition("/")[2]
            if name["url"] != self._url and name["queued"]:
                queued.add(run_id)
            elif name["url"] != self._url and state.is_placed:
                holding.add(run_id)
        return Neighbours(frozenset(holding), frozenset(queued))

    def _list_with_names(self) -> list[tuple[ReservationState, re.Match[str]]]:
        states = self._driver.call("reservations")
        return [(each, name) for each in states if (name := _NAME.fullmatch(each.name))]
