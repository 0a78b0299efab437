"""Copies on other nodes in the simulation: the network between workers, its faults and promises.

The real `Copies` and `CopyMachine` decide. A world without copies draws nothing here, so its
schedule is the same as if they did not exist.
"""

import itertools
from collections import defaultdict
from random import Random

from relight import bounds
from relight.runtime.controller import events as e
from relight.runtime.controller.states import Draining
from relight.runtime.protocol import messages as m
from relight.runtime.worker.checkpoints import copy_machine as machine

NODE_LOSSES = {"lose_node", "lose_node_in_a_copy", "lose_worker", "notice"}
COPY_FAULTS = (
    *("lose_node", "lose_node_in_a_copy", "lose_both_holders"),
    *("run_short_of_memory", "spoil_copies", "add_spare"),
)


class Network:
    def __init__(self, world, wanted):
        self._world, self.wanted, self.chance = world, wanted, Random(~world.seed)
        self.ranks_a_node = self.chance.choice((1, 1, 2)) if wanted else 2
        self.has_spare = bool(wanted) and self.chance.random() < 0.4
        self.seen = set()
        self._copy_s = self.chance.choice((0.02, 0.1, 0.6))
        self._stamps, self._numbers = {}, itertools.count()
        self._holders, self._records = {}, defaultdict(dict)
        self._short, self._spoiling = set(), set()
        self._strikes_next_copy = False
        self._copied = defaultdict(set)
        """The ranks whose parts have been copied, by attempt and step."""
        self._secured, self._told_secured = {}, {}
        self._overwritten, self._secured_at_end = set(), {}

    # What `saves.py` does on a real worker

    def announce(self, worker):
        if self.wanted:
            worker.say(m.Reachable(m.Peer(worker.node, (worker.id, 0), b"")))
        return worker

    def restamp(self, worker, buffer):
        self._stamps[worker.id, buffer] = b"%d" % next(self._numbers)

    def holder(self, worker, buffer, extents):
        stamp = self._stamps[worker.id, buffer]
        return m.Holder(worker.node, "", (worker.id, 0), stamp, extents, buffer)

    def hear(self, worker, command):
        match command:
            case m.SendRecords(attempt, rank):
                worker.say(m.CopiedRecords(attempt, rank, self._records[worker, attempt, rank]))
                return
            case m.CopyTo(peers=peers):
                self._holders[worker] = [self._at(peer.address) for peer in peers]
                self._told_secured[worker] = self._told_secured.get(worker) if peers else None
            case m.Secured(step):
                self._told_secured[worker] = worker.attempt, step
        worker.handle(command)

    def send_record(self, worker):
        for holder in self._holders.get(worker, ()):
            steps = worker.step - 1, worker.step
            self._records[holder, worker.attempt, worker.rank] = dict.fromkeys(steps, b"record")

    def receive(self, worker, command):
        source = self._at(command.order.original.address)
        assert source.node != worker.node, "a copy stays on its node"
        assert command.buffer not in worker.uploads, "a mirror is refilled during its upload"
        self.restamp(worker, command.buffer)
        worker.contents[command.buffer] = None
        takes_s = bounds.PEER_S if source.is_cut_off else self.chance.random() * self._copy_s
        self._world.after(takes_s, self._end_copy, worker, source, command)
        if self._strikes_next_copy:
            self._strikes_next_copy = False
            self.seen.add("lost a node in a copy")
            victim = self.chance.choice((source, worker))
            self._world.after(takes_s / 2, self._world.lose_node, victim.node)

    def discard(self, worker, buffer):
        assert buffer not in worker.uploads, "a mirror is freed during its upload"
        del worker.contents[buffer], self._stamps[worker.id, buffer]

    def _end_copy(self, worker, source, command):
        buffer, original = command.buffer, command.order.original
        if worker in self._short:
            result = machine.MemoryShort(buffer, "no memory")
        elif not source.is_alive or source.is_cut_off or worker in self._spoiling:
            result = machine.NotReceived(buffer, "it did not arrive whole")
        elif self._stamps[source.id, original.buffer] != original.stamp:
            result = machine.NotReceived(buffer, None)
        else:
            worker.contents[buffer] = contents = source.contents[original.buffer]
            self._copied[contents].add(source)
            holder = self.holder(worker, buffer, original.extents)
            result = machine.Received(buffer, holder, {"model": [(1, None)]}, 0.01)
        worker.end_work(result)

    def _at(self, address):
        return next(worker for worker in self._world.everyone if worker.id == address[0])

    # The faults

    def drawn_faults(self):
        chance, program = self.chance, self._world.program
        for _ in range(chance.choice((0, 1, 1, 1, 2)) if self.wanted else 0):
            state = chance.choice(("Running",) * 6 + ("Rescuing", "Draining"))
            within_s = program.steps * program.step_s if state == "Running" else 0.3
            yield state, within_s * chance.uniform(0.5, 1), chance.choice(COPY_FAULTS)

    def strike(self, fault, worker):
        world = self._world
        holders = self._holders.get(worker) or [worker]
        match fault:
            case "lose_node":
                world.lose_node(worker.node)
            case "lose_node_in_a_copy":
                self._strikes_next_copy = True
            case "lose_both_holders":
                if world.attempt.number in self._secured:
                    self.seen.add("lost both holders")
                for each in worker, *holders:
                    world.after(self.chance.choice((0, 0, 1.5)), world.lose_node, each.node)
            case "run_short_of_memory":
                self._short.add(holders[0])
                holders[0].end_work(machine.MemoryShort(None, "no memory"))
            case "spoil_copies":
                self._spoiling.add(holders[0])
            case "add_spare":
                world.add_spare()

    # The promises

    def check_command(self, command):
        world, number = self._world, self._world.attempt.number
        match command:
            case e.Send(m.Secured(step)):
                self._secured[number] = step
                is_copied = self._copied[number, step] >= set(world.workers)
                assert is_copied or world.struck, "a step was secured before it was copied"
            case e.Send(m.Freeze() | m.Stop()):
                self._secured_at_end.setdefault(number, self._secured.get(number, 0))
            case e.Send(m.OfferSnapshot()) if isinstance(world.attempt.state, Draining):
                self.seen.add("offered a snapshot for a lost save")
            case e.Tell(_, m.Upload()):
                self.seen.add("uploaded a copy")

    def check_grant(self, worker, buffer, is_for_save):
        if (step := worker.snapshots.get(buffer)) is not None:
            snapshot = worker.attempt, step
            is_secured = snapshot == self._told_secured.get(worker)
            assert is_for_save or not is_secured, "the secured snapshot was overwritten"
            self._overwritten |= {snapshot} if is_for_save else set()

    def check_attempt(self):
        """A save may have taken the secured snapshot's buffer, since a save waits for no copy."""
        world, number = self._world, self._world.attempt.number
        step = self._secured_at_end.get(number)
        if step and self._has_lost_one_node() and (number, step) not in self._overwritten:
            self.seen.add("outlived a node")
            assert world.saved_step >= step, "a lost node cost a secured step"

    def check_end(self):
        world = self._world
        if self._secured_at_end.get(1) and self._has_lost_one_node() and world.records:
            step, committed = world.records[0].pending_step, [c.step for c in world.commits]
            is_copied = self._copied[1, step] >= set(world.first_workers)
            assert step in committed or not is_copied, "a copied save was not committed"

    def _has_lost_one_node(self):
        faults = [fault for _, fault, _ in self._world.struck if fault != "add_spare"]
        return len(faults) == 1 and faults[0] in NODE_LOSSES
