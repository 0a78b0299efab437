"""Hot spares: workers that wait with their libraries imported, to take a lost node's ranks.

The next plan finds them by itself, since it prefers warm workers.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from relight.job.model import Job
from relight.runtime.cluster.group import placement
from relight.runtime.cluster.group.placement import FreeResources, Node
from relight.runtime.cluster.group.worker_group import WorkerGroup
from relight.runtime.cluster.group.worker_handle import WorkerHandle
from relight.wording import count


class Spares:
    def __init__(self, job: Job, group: WorkerGroup, warn: Callable[[str], None]) -> None:
        self.demands = [job.demand(-1)] * job.workers.spares
        self._group, self._warn = group, warn
        self._has_warned = False

    def keep(self, ranks: Sequence[WorkerHandle], nodes: Sequence[Node]) -> list[WorkerHandle]:
        """Return the spares on these nodes, and release all other workers except `ranks`."""
        # The plan may have put a new worker with another demand in the room that a spare holds.
        claimed = {w.node.id for w in ranks if not w.ready and w.demand not in self.demands[:1]}
        usable, taken = {node.id for node in nodes} - claimed, set(ranks)
        idle = (w for w in self._group.workers if w not in taken and w.node.id in usable)
        spares = [w for w in idle if not w.lost and w.demand in self.demands[:1]]
        self._group.keep_only([*ranks, *spares[: len(self.demands)]])
        return spares[: len(self.demands)]

    def add(self, ranks: Sequence[WorkerHandle], nodes: Sequence[Node], missing: int) -> None:
        """Start spares where there is room, and where possible on nodes that have no rank."""
        group, busy = self._group, {worker.node.id for worker in ranks}
        free = {node.id: Counter(node.free) for node in nodes}
        for worker in group.workers:
            free.get(worker.node.id, Counter()).subtract(worker.demand)
        need = placement.need_of(demand := self.demands[0])
        for node_id in sorted(free, key=lambda node_id: (node_id in busy, node_id)):
            if node := group.monitor.nodes.get(node_id):
                seats = FreeResources.of(free[node_id]).seats(need, missing)
                group.preload([group.add(node, demand) for _ in range(seats)])
                missing -= seats
        if missing and not self._has_warned:
            self._has_warned = True
            self._warn(f"The cluster has no room for {count(missing, 'spare worker')} for now.")
