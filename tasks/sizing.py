"""Gets the group its workers: at an attempt's start, and as capacity comes while it runs."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import replace

from relight.schema.errors import RelightError
from relight.schema.run import now
from relight.schema.wording import count
from relight.tasks import placement
from relight.tasks.group import Group
from relight.tasks.owner import Owner
from relight.tasks.placement import Node
from relight.tasks.policies import Policies
from relight.tasks.reservations import Neighbours, Reservation
from relight.tasks.slots import SlotHandle
from relight.tasks.worker import messages as m

REPLAN_S = 0.25
REFUSED_S = 1
RESERVE_S = 5
"""A reservation has lost its resources to somebody else if Ray finds no room for it after the
first of these, or has not granted it after the second."""
YIELD_S = 2
"""A run that holds part of a group gives it up within this long, once another is queued too."""


class StartFailed(RelightError):
    """The workers could not be had, or could not start."""


class Sizing:
    def __init__(self, owner: Owner, group: Group, policies: Policies) -> None:
        self._owner, self._group, self._policies = owner, group, policies
        self._workers = owner.job.workers
        self._demands = [owner.job.demand(rank) for rank in range(self._workers.sizes[-1])]
        self._requests: list[Reservation] = []
        self._requested: object = None
        self._had_room: set[str] = set()
        self._seen: tuple[object, float] = None, 0
        self._growing: tuple[list[SlotHandle], float] | None = None
        self._broken: frozenset[str] = frozenset()
        self._yield_at = math.inf
        self._has_gathered = False

    def gather(self) -> list[SlotHandle]:
        """Wait for the largest group that fits, with every slot ready."""
        self._growing, self._seen = None, (None, 0)
        timeout_s = self._owner.job.failure.start_timeout_s
        deadline = time.monotonic() + timeout_s
        slots: list[SlotHandle] = []
        planned_at, why = 0.0, ""
        while True:
            self._owner.check()
            self._group.driver.check()
            if not slots or self._is_spoilt(slots, planned_at):
                slots, why = self._plan()
                planned_at = time.monotonic()
            if slots and all(slot.ready for slot in slots):
                self._has_gathered = True
                return slots
            self._owner.wait_for(why if slots else f"{why} (for up to {timeout_s:g} s)")
            if time.monotonic() > deadline:
                raise StartFailed(
                    f"Gave up after {timeout_s:g} s of waiting for {why}. "
                    "Add nodes, ask for less, or raise failure.start_timeout_s."
                )
            for _, news in self._group.news(REPLAN_S):
                if isinstance(news, m.Failed) and news.error.kind == "bug":
                    raise StartFailed(f"A worker cannot start {news.error.message}")

    def larger_size(self) -> int | None:
        """Called while an attempt runs. A size once its new slots are up and warm, else None."""
        ranks = self._group.ranks
        if len(ranks) == len(self._demands):
            return None
        if self._growing:
            slots, since = self._growing
            late = time.monotonic() - since > self._owner.job.failure.start_timeout_s
            if not (late or self._is_spoilt(slots, since)):
                return len(slots) if all(slot.ready for slot in slots) else None
            self._group.keep_only(ranks)
            self._growing, self._seen = None, (None, 0)

        avoided = self._policies.avoided_nodes(self._owner.log.run, now())
        avoided = (avoided | self._broken_nodes()) - {slot.machine.id for slot in ranks}
        nodes = self._group.nodes(without=avoided)
        capacity = self._capacity(nodes)
        self._request(capacity, avoided)
        if (seen := (capacity, {node.id for node in nodes})) != self._seen[0]:
            self._seen = seen, time.monotonic()
        unchanged_s = time.monotonic() - self._seen[1]
        grow = self._policies.should_grow(self._workers, len(ranks), capacity, unchanged_s)
        if grow and (slots := self._fill(nodes, capacity)):  # none if a node has just left
            self._growing = slots, time.monotonic()
        return None

    def withdraw(self) -> None:
        while self._requests:
            self._requests.pop().release()
        self._requested = None

    def _plan(self) -> tuple[list[SlotHandle], str]:
        """The slots of the best plan, if there is one, and what there is to wait for."""
        broken = self._broken_nodes()
        self._group.mend(without=broken)
        avoided = self._policies.avoided_nodes(self._owner.log.run, now())
        for without in (avoided | broken, broken):  # a bad node is better than none
            nodes = self._group.nodes(without)
            capacity = self._capacity(nodes)
            if slots := self._fill(nodes, capacity):
                break
        self._request(capacity, without, queued=not slots)
        if slots:
            self._yield_at = math.inf
            self._group.keep_only(slots)
            return slots, f"{count(len(slots), 'worker')} to start"
        neighbours = self._group.reservations.neighbours()
        usable = set() if self._should_yield(neighbours) else {node.id for node in nodes}
        self._group.keep_only([slot for slot in self._group.slots if slot.machine.id in usable])
        return [], self._lack(nodes, broken, neighbours)

    def _should_yield(self, neighbours: Neighbours) -> bool:
        """Runs that each hold part of a group would wait for one another for ever.

        Each waits for a random while, so that the first to give up leaves room for another.
        """
        if not (neighbours.queued and self._group.slots):
            self._yield_at = math.inf
        elif self._yield_at == math.inf:
            self._yield_at = time.monotonic() + random.Random().uniform(0, YIELD_S)
        return time.monotonic() >= self._yield_at

    def _lack(self, nodes: Sequence[Node], broken: frozenset[str], neighbours: Neighbours) -> str:
        """What the smallest group waits for. Raises if waiting cannot help."""
        job, least = self._owner.job, self._demands[: self._workers.sizes[0]]
        workers, per_node = count(len(least), "worker"), self._workers.per_node
        why = placement.shortage(least, nodes, per_node)
        empty = [replace(node, free=node.total) for node in nodes]
        needs_more_nodes = placement.place(least, empty, per_node) is None
        if broken:
            failure = self._group.start_failures[min(broken)][-1].why
            # Where no worker has ever trained, the cause is more likely the job than the node.
            if needs_more_nodes and (job.cluster == "local" or not self._has_gathered):
                raise StartFailed(failure)
            why += f", not counting {count(len(broken), 'node')} ({failure.rstrip('.')})"
        if job.cluster == "local" and nodes and needs_more_nodes:
            raise StartFailed(
                f"This machine has no room for {workers}: {why}. "
                "Ask for less in `resources`, or set `cluster` to a Ray that has more."
            )
        if warned := len(self._group.cluster.warned.keys() & self._group.cluster.machines):
            why += f", not counting {warned} under an eviction notice"
        if neighbours.holding and not needs_more_nodes:
            return f"its turn on the cluster, after {', '.join(sorted(neighbours.holding)):.200}"
        return f"room for {workers}: {why}"

    def _broken_nodes(self) -> frozenset[str]:
        """The nodes that are left out for now, as workers cannot start there."""
        failures = self._group.start_failures
        broken = frozenset(
            node
            for node in failures.keys() & self._group.cluster.machines
            if self._policies.cannot_start(failures[node], time.monotonic())
        )
        for node in sorted(broken - self._broken):
            self._owner.warn(f"Node {node[:8]} is left out for now. {failures[node][-1].why}")
        self._broken = broken
        return broken

    def _capacity(self, nodes: Sequence[Node]) -> int:
        return placement.capacity(self._demands, nodes, self._workers.per_node)

    def _fill(self, nodes: Sequence[Node], capacity: int) -> list[SlotHandle]:
        size = self._policies.size_for(self._workers, capacity)
        plan = size and placement.place(self._demands[:size], nodes, self._workers.per_node)
        machines = self._group.cluster.machines
        if not plan or not machines.keys() >= set(plan):
            return []
        return self._group.fill([machines[node_id] for node_id in plan])

    def _is_spoilt(self, slots: Sequence[SlotHandle], since: float) -> bool:
        cluster = self._group.cluster
        for slot in slots:
            node = slot.machine.id
            if slot.lost or node in cluster.warned or node not in cluster.machines:
                return True
        waited_s, refused = time.monotonic() - since, False
        for slot in slots if waited_s > REFUSED_S else ():
            standing = None if slot.ready else slot.reservation.standing()
            if (
                standing
                and not standing.is_placed
                and (standing.lacks_room or waited_s > RESERVE_S)
            ):
                slot.lost, refused = "was not granted its resources", True
                slot.kill()
        return refused

    def _request(self, capacity: int, avoided: frozenset[str], *, queued: bool = False) -> None:
        """Show Ray's autoscaler what is missing, as reservations that fit nowhere yet.

        Unlike `request_resources` they are ours alone, and Ray drops them if we die. One that gets
        placed has found room, and makes way for a planned slot. Later ones stay off that node:
        they would take its room again and again, and capacity would never settle.
        """
        if self._owner.job.cluster == "local":
            return
        cluster = self._group.cluster
        landed = {node for request in self._requests[:8] if (node := request.standing().node)}
        self._had_room = (self._had_room & cluster.machines.keys()) | landed
        shunned = sorted({*avoided, *cluster.warned, *self._had_room})
        if self._requested != (capacity, shunned, queued):
            self.withdraw()
            where = f"!in({','.join(shunned)})" if shunned else None
            reserve, missing = self._group.reservations.reserve, self._demands[capacity:]
            self._requests = [reserve(demand, where, queued=queued) for demand in missing]
            self._requested = capacity, shunned, queued
