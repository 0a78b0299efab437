"""The worker group: the slots that the run holds, and their order as ranks."""

import os
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

from relight.schema.job import Job
from relight.storage.log import Log
from relight.tasks import shipping
from relight.tasks.cluster import Cluster, Machine
from relight.tasks.code import Code
from relight.tasks.driver import Driver
from relight.tasks.inbox import Inbox
from relight.tasks.placement import Node
from relight.tasks.policies import StartFailure
from relight.tasks.reservations import Reservation, Reservations
from relight.tasks.slots import Listener, SlotHandle
from relight.tasks.worker import messages as m

STACKS_S = 5
CLOSE_S = 3


class Group:
    def __init__(self, job: Job, log: Log, inbox: Inbox, code: Code, driver: Driver) -> None:
        self.driver, self.code = driver, code
        self.cluster = Cluster(driver, inbox.put)
        self.reservations = Reservations(driver, log.run.url, log.term)
        self.start_failures: dict[str, list[StartFailure]] = defaultdict(list)
        """By node, since a worker last started there."""
        self.slots: list[SlotHandle] = []
        self.ranks: list[SlotHandle] = []
        """The slots of the present attempt."""
        self._job, self._inbox = job, inbox
        self._listener = Listener()
        self._releasing, self._releases = ThreadPoolExecutor(1), list[Future[None]]()
        env, secrets = shipping.environment(job), shipping.secrets(job)
        self._prepare = m.Prepare(
            job, log.run.run_id, log.term, uuid.uuid4().hex, env, secrets, code.shipped
        )

    def news(self, timeout_s: float) -> Iterator[tuple[SlotHandle, m.News]]:
        """Sleep until a slot has news, or something else wakes the owner."""
        slot, batch = self._inbox.get(timeout_s) or (None, [])
        for news in batch:
            assert slot
            if slot.lost:
                return
            match news:
                case m.Ready():
                    slot.ready = news
                    self.start_failures.pop(slot.machine.id, None)
                case m.Failed(error) if error.kind == "start" and slot not in self.ranks:
                    self._note_start_failure(slot, f"A worker cannot start {error.message}")
                    slot.lost = "could not start"
                    slot.kill()
                case m.Notice():
                    self.cluster.warn(slot.machine.id, news)
                case m.Lost(reason):
                    slot.lost = reason
                    slot.kill()
                    if not slot.ready:
                        self._note_start_failure(slot, _dying(slot), is_loss=True)
            yield slot, news

    def nodes(self, without: frozenset[str]) -> list[Node]:
        """The nodes that can be planned with, counting what our own slots hold as free."""
        held: dict[str, Counter[str]] = defaultdict(Counter)
        kept = Counter(slot.machine.id for slot in self.slots)
        for slot in self.slots:
            held[slot.machine.id].update(slot.demand)
        asked = {
            name for rank in (*self._job.rank_resources, -1) for name in self._job.demand(rank)
        }
        nodes = []
        for machine in self.cluster.machines.values():
            if machine.id not in without and machine.id not in self.cluster.warned:
                total = {n: a for n, a in machine.total.items() if n in asked or n[:5] != "node:"}
                ours = held[machine.id]
                free = {n: min(machine.free.get(n, 0) + ours[n], a) for n, a in total.items()}
                nodes.append(Node(machine.id, free, total, kept[machine.id]))
        return nodes

    def fill(self, plan: Sequence[Machine]) -> list[SlotHandle]:
        """A slot for each rank of the plan: one that we hold if there is one, else a new one."""
        spare = defaultdict(list)
        for slot in reversed(self.slots):
            spare[slot.machine.id, frozenset(slot.demand.items())].append(slot)
        filled = []
        for rank, machine in enumerate(plan):
            demand = self._job.demand(rank)
            if kept := spare[machine.id, frozenset(demand.items())]:
                filled.append(kept.pop())
            else:
                reservation = self.reservations.reserve(demand, machine.id)
                filled.append(self._start(machine, demand, reservation))
        return filled

    def mend(self, without: frozenset[str]) -> None:
        """Start lost slots again in their reservations, unless their node is gone or left out."""
        for slot in [slot for slot in self.slots if slot.lost]:
            self.slots.remove(slot)
            self.cluster.suspect(slot.machine.id)
            is_sound = slot.machine.id in self.cluster.machines.keys() - without
            if is_sound and slot.reservation.standing().is_placed:
                self._start(slot.machine, slot.demand, slot.reservation)
            else:
                slot.reservation.release()

    def keep_only(self, keep: Sequence[SlotHandle]) -> None:
        kept = set(keep)
        leaving = [slot for slot in self.slots if slot not in kept]
        self.slots = list(keep)
        closing = list(filter(None, (slot.close() for slot in leaving)))
        for slot in leaving:
            slot.lost = "was released"

        def release() -> None:
            wait(closing, CLOSE_S)
            for slot in leaving:
                slot.kill()
                slot.reservation.release()

        if leaving:  # the next attempt need not wait for them to tidy their nodes
            unsettled = [r for r in self._releases if not r.done() or r.exception()]
            self._releases = [*unsettled, self._releasing.submit(release)]

    def stacks(self, *, wake: bool) -> dict[int, m.Stack]:
        """Where each rank is. Any thread may ask."""
        answers = []
        for slot in self.ranks:
            slot.stack = Future()
            answers.append(slot.stack)
            slot.tell(m.DumpStack(wake))
        wait(answers, STACKS_S)
        none = m.Stack("", False)
        return {rank: a.result() if a.done() else none for rank, a in enumerate(answers)}

    def close(self) -> None:
        self.ranks = []
        try:
            self.keep_only([])
            for release in self._releases:
                release.result()
        finally:
            self._releasing.shutdown()
            self._listener.close()
            self.cluster.close()

    def _note_start_failure(self, slot: SlotHandle, why: str, *, is_loss: bool = False) -> None:
        self.start_failures[slot.machine.id].append(StartFailure(time.monotonic(), why, is_loss))

    def _start(
        self, machine: Machine, demand: Mapping[str, float], reservation: Reservation
    ) -> SlotHandle:
        slot = SlotHandle(machine, demand, reservation, self._listener, self._inbox)
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(int(demand.get("CPU", 1)), 1))
        slot.tell(replace(self._prepare, env={**self._prepare.env, "OMP_NUM_THREADS": threads}))
        self.slots.append(slot)
        return slot


def _dying(slot: SlotHandle) -> str:
    return (
        f"Workers keep dying as they start: the last, on {slot.machine.host}, {slot.lost}. "
        "Check that the node has this version of relight, and memory."
    )
