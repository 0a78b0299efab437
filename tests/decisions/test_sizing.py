"""Growth, against a stand-in group whose nodes can leave at the worst moment."""

from types import SimpleNamespace

from relight.flows.training import POLICIES
from relight.schema.job import Job
from relight.tasks.placement import Node
from relight.tasks.sizing import Sizing


class StandInGroup:
    def __init__(self, *node_ids):
        self.cluster = SimpleNamespace(machines={}, warned={})
        for node_id in node_ids:
            self.join(node_id)
        self.ranks = self.fill([self.cluster.machines[node_ids[0]]])
        self.leaving, self.start_failures = None, {}

    def join(self, node_id):
        self.cluster.machines[node_id] = SimpleNamespace(id=node_id)

    def nodes(self, without):
        nodes = [Node(node_id, {"CPU": 1}, {"CPU": 1}) for node_id in self.cluster.machines]
        self.cluster.machines.pop(self.leaving, None)
        return nodes

    def fill(self, plan):
        return [SimpleNamespace(machine=machine, ready=True, lost=None) for machine in plan]


def test_a_node_that_leaves_while_growth_is_planned_does_not_block_the_next_one():
    job = Job(entrypoint="train.py:train", workers={"min": 1, "max": 2, "settle_s": 0})
    owner = SimpleNamespace(job=job, log=SimpleNamespace(run=SimpleNamespace(attempts=())))
    group = StandInGroup("first", "brief")
    sizing = Sizing(owner, group, POLICIES)

    group.leaving = "brief"
    assert sizing.larger_size() is None
    assert list(group.cluster.machines) == ["first"]

    group.join("next")
    assert [sizing.larger_size(), sizing.larger_size()] == [None, 2]
