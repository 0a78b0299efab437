"""From a notice or a lost node to the new group's next step. Each worker has its own raylet."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import ray
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

from benchmarks.figures import Figure
from benchmarks.peers import SAVE_EVERY
from benchmarks.sitting import Sitting
from benchmarks.training import RAY_TRAIN, RELIGHT, Training
from relight.runtime.cluster.drain import drain
from tests.ray_cluster import Raylet

NODES = 3
SEAT = {"seat": 1}
SPARE_START_S = 15
RAY_TRAIN_NOTICE_S = 6
"""Ray Train looks for notices every 5 s."""


def notice(sitting: Sitting) -> Iterator[Figure]:
    """An elastic group of three loses a node, goes on with two, and grows again for the next."""
    restarts_s = sitting.plain_restarts_s()
    elastic = {"min": NODES - 1, "max": NODES, "settle_s": 0}
    times_s = evictions_s(sitting, RELIGHT, elastic, NODES, sitting.repeats)
    samples = {RELIGHT: times_s, "a restart": restarts_s}
    yield Figure("Notice to next step, shrinking", "s", samples).at_most(2, "a restart")


def move(sitting: Sitting) -> Iterator[Figure]:
    """A group of two moves a worker to an idle node.

    Ray Train trains on until the node is gone, so its time is counted only from then.
    """
    samples = {
        system: evictions_s(sitting, system, NODES - 1, NODES - 1, sitting.repeats)
        for system in (RELIGHT, RAY_TRAIN)
    }
    yield Figure("Notice to next step, moving to an idle node", "s", samples)


def spare(sitting: Sitting) -> Iterator[Figure]:
    """A node of two is killed with no notice. The time includes that until it is noticed."""
    samples = {
        label: evictions_s(sitting, RELIGHT, workers, NODES - 1, sitting.repeats, crash)
        for label, workers in {
            "a spare": {"min": NODES - 1, "spares": 1},
            "none": NODES - 1,
        }.items()
    }
    yield Figure("A lost node to the next step, on another with", "s", samples).within(0, 1)


def evictions_s(
    sitting: Sitting,
    system: str,
    workers: int | dict,
    size: int,
    count: int,
    upset: Callable[[Training, Raylet], float] | None = None,
) -> list[float]:
    cluster, times_s = sitting.cluster, []

    def fill_cluster() -> None:
        while len(cluster.raylets) < NODES:
            cluster.add_node(SEAT)
        assert all(raylet.id for raylet in cluster.raylets)

    workload = {"workers": workers, "resources": {"CPU": 0, **SEAT}}
    try:
        fill_cluster()
        with sitting.on_cluster(system, save_every=SAVE_EVERY[system], **workload) as training:
            for _ in range(count):
                fill_cluster()
                training.until(lambda s: s.size == size, "a whole group", len(training.read()))
                training.train_for(SPARE_START_S if upset else 3)
                family = {process.pid for process in training.trainer(size - 1).parents()}
                [node] = [raylet for raylet in cluster.raylets if raylet.process.pid in family]
                times_s.append((upset or evict)(training, node))
                cluster.raylets.remove(node)
    finally:
        cluster.remove_nodes()
    return times_s


def crash(training: Training, node: Raylet) -> float:
    return training.next_group(node.crash)


def evict(training: Training, node: Raylet) -> float:
    if training.system == RELIGHT:
        address = ray.get_runtime_context().gcs_address
        time_s = training.next_group(partial(drain, node.id, address=address))
        node.crash()
        return time_s
    deadline_ms = int(1000 * (time.time() + RAY_TRAIN_NOTICE_S))
    gcs = ray._private.worker.global_worker.gcs_client
    accepted, why = gcs.drain_node(node.id, DRAIN_NODE_REASON_PREEMPTION, "evicted", deadline_ms)
    assert accepted, why
    time.sleep(RAY_TRAIN_NOTICE_S)
    return training.next_group(node.crash)
