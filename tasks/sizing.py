"""Gets the group its workers: at an attempt's start, and as capacity comes while it runs."""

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
from relight.tasks.slots import Reservation, SlotHandle
from relight.tasks.worker import messages as m

REPLAN_S = 0.25
RESERVE_S = 5
"""A reservation that is not granted by then has lost its resources to somebody else."""
MAX_SLOT_LOSSES = 3
"""For each worker, in one start."""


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

    def gather(self) -> list[SlotHandle]:
        """Wait for the largest group that fits, with every slot ready."""
        self._growing, self._seen = None, (None, 0)
        timeout_s = self._owner.job.failure.start_timeout_s
        deadline, losses = time.monotonic() + timeout_s, 0
        slots: list[SlotHandle] = []
        planned_at, why = 0.0, ""
        while True:
            self._owner.check()
            if not slots or self._is_spoilt(slots, planned_at):
                self._group.mend()
                slots, why = self._plan()
                planned_at = time.monotonic()
            if slots and all(slot.ready for slot in slots):
                return slots
            self._owner.wait_for(why if slots else f"{why} (for up to {timeout_s:g} s)")
            if time.monotonic() > deadline:
                raise StartFailed(
                    f"Gave up after {timeout_s:g} s of waiting for {why}. "
                    "Add nodes, ask for less, or raise failure.start_timeout_s."
                )
            for slot, news in self._group.news(REPLAN_S):
                if isinstance(news, m.Failed):
                    raise StartFailed(f"A worker cannot start {news.error.message}")
                losses += isinstance(news, m.Lost)
                if losses > MAX_SLOT_LOSSES * len(self._demands):
                    raise StartFailed(
                        f"Workers keep dying as they start: the last, on {slot.machine.host}, "
                        f"{slot.lost}. Check that the node has this version of relight, and memory."
                    )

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
        avoided -= {slot.machine.id for slot in ranks}
        nodes = self._group.nodes(without=avoided)
        capacity = placement.capacity(self._demands, nodes)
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
        avoided = self._policies.avoided_nodes(self._owner.log.run, now())
        for without in (avoided, frozenset[str]()):  # a bad node is better than none
            nodes = self._group.nodes(without)
            capacity = placement.capacity(self._demands, nodes)
            if slots := self._fill(nodes, capacity):
                break
        self._request(capacity, without)
        usable = {node.id for node in nodes}
        self._group.keep_only(slots or [s for s in self._group.slots if s.machine.id in usable])
        if slots:
            return slots, f"{count(len(slots), 'worker')} to start"
        least = self._workers.sizes[0]
        why = placement.shortage(self._demands[:least], nodes)
        if self._owner.job.cluster == "local" and nodes:
            empty = [replace(node, free=node.total) for node in nodes]
            if placement.place(self._demands[:least], empty) is None:  # and no node will join
                raise StartFailed(
                    f"This machine has no room for {count(least, 'worker')}: {why}. "
                    "Ask for less in `resources`, or set `cluster` to a Ray that has more."
                )
        if warned := len(self._group.cluster.warned.keys() & self._group.cluster.machines):
            why += f", not counting {warned} under an eviction notice"
        return [], f"room for {count(least, 'worker')}: {why}"

    def _fill(self, nodes: Sequence[Node], capacity: int) -> list[SlotHandle]:
        size = self._policies.size_for(self._workers, capacity)
        plan = placement.place(self._demands[:size], nodes) if size else None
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
        if time.monotonic() - since > RESERVE_S:
            refused = [s for s in slots if not s.ready and not s.reservation.is_placed()]
            for slot in refused:
                slot.lost = "was not granted its resources"
                slot.kill()
            return bool(refused)
        return False

    def _request(self, capacity: int, avoided: frozenset[str]) -> None:
        """Show Ray's autoscaler what is missing, as reservations that fit nowhere yet.

        Unlike `request_resources` they are ours alone, and Ray drops them if we die. One that gets
        placed has found room, and makes way for a planned slot. Later ones stay off that node:
        they would take its room again and again, and capacity would never settle.
        """
        if self._owner.job.cluster == "local":
            return
        cluster = self._group.cluster
        landed = {node for request in self._requests[:8] if (node := request.node())}
        self._had_room = (self._had_room & cluster.machines.keys()) | landed
        shunned = sorted({*avoided, *cluster.warned, *self._had_room})
        if self._requested != (capacity, shunned):
            self.withdraw()
            where = f"!in({','.join(shunned)})" if shunned else None
            self._requests = [self._group.reserve(d, where) for d in self._demands[capacity:]]
            self._requested = capacity, shunned
