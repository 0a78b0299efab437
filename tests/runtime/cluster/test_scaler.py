"""Growth and spares, against a stand-in group whose nodes can leave at the worst moment."""

import math
from types import SimpleNamespace
from unittest.mock import Mock

from relight import bounds
from relight.flows.policies import scaling
from relight.job.model import Job
from relight.runtime.cluster.group.scaler import Scaler
from relight.runtime.cluster.group.worker_group import WorkerGroup
from relight.runtime.cluster.nodes import RayNode
from relight.runtime.controller.events import Grown


class StandInGroup(WorkerGroup):
    """The real group's bookkeeping, with no Ray behind it. Each node has room for one worker."""

    def __init__(self, job, *node_ids):
        self._job, self._releases, self._released, self._imports = job, [], [], None
        self.monitor = SimpleNamespace(nodes={}, warned={}, suspect=lambda node_id: None)
        self.workers, self.uploaders, self.leaving, self.start_failures = [], frozenset(), None, {}
        for node_id in node_ids:
            self.join(node_id)

    def join(self, node_id, cpus=1):
        self.monitor.nodes[node_id] = RayNode(node_id, node_id, "", 0, {"CPU": cpus}, {"CPU": cpus})

    def nodes(self, without):
        nodes = super().nodes(without)
        self.monitor.nodes.pop(self.leaving, None)
        return nodes

    def add(self, node, demand):
        self.workers.append(Mock(node=node, demand=demand, lost=None, started_at=math.inf))
        self.workers[-1].close.return_value = None
        return self.workers[-1]


def scaled(workers, *node_ids):
    job = Job(entrypoint="train.py:train", workers=workers)
    log, warnings = SimpleNamespace(run=SimpleNamespace(attempts=())), []
    group = StandInGroup(job, *node_ids)
    return Scaler(job, log, group, scaling, warnings.append), group, warnings


def nodes_of(workers):
    return [worker.node.id for worker in workers]


def test_a_node_that_leaves_while_growth_is_planned_does_not_block_the_next_one():
    scaler, group, _ = scaled({"min": 1, "max": 2, "settle_s": 0}, "first")
    scaler.place()
    group.join("brief")

    group.leaving = "brief"
    assert scaler.grow() is None
    assert list(group.monitor.nodes) == ["first"]

    group.join("next")
    assert [scaler.grow(), scaler.grow()] == [None, Grown(2)]


def test_a_spare_goes_to_a_node_with_no_rank_if_there_is_one():
    scaler, group, _ = scaled({"min": 2, "spares": 2})
    group.join("large", cpus=4)
    group.join("small")
    scaler.place()

    assert nodes_of(group.ranks) == ["large", "large"]
    assert nodes_of(group.workers[2:]) == ["small", "large"]


def test_a_restart_moves_no_rank_to_a_spare_unless_its_node_is_gone(monkeypatch):
    monkeypatch.setattr(bounds, "NEW_SPARE_S", 0)
    scaler, group, warnings = scaled({"min": 2, "spares": 1}, "m", "n")
    scaler.place()
    assert warnings == ["The cluster has no room for 1 spare worker for now."]
    group.join("a")
    assert scaler.grow() is None
    first, second, spare = group.workers

    scaler.place()
    assert group.ranks == [first, second] and spare in group.workers

    first.lost = "died"
    del group.monitor.nodes["m"]
    scaler.place()
    assert set(group.ranks) == set(group.workers) == {second, spare}


def test_a_spare_takes_the_lost_rank_and_the_others_keep_theirs():
    scaler, group, _ = scaled({"min": 3, "spares": 1}, *"abcd")
    assert scaler.place().nodes == ("a", "b", "c")
    group.workers[0].lost = "died"
    del group.monitor.nodes["a"]

    assert scaler.place().nodes == ("d", "b", "c")


def test_a_worker_with_no_rank_is_kept_for_as_long_as_it_uploads():
    scaler, group, _ = scaled({"min": 2, "max": 4, "multiple_of": 2}, *"abcd")
    scaler.place()
    group.uploaders = frozenset(worker.id for worker in group.workers[1:])
    group.workers[0].lost = "died"
    del group.monitor.nodes["a"]

    scaler.place()
    assert (len(group.ranks), len(group.workers)) == (2, 3)

    group.uploaders = frozenset()
    scaler.grow()
    assert group.workers == group.ranks
