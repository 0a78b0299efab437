"""What relight needs of Ray's private parts. A failure here names what an upgrade has changed."""

import time

import pytest
import ray

from relight.runtime.cluster.ray_calls import RayCalls
from relight.runtime.embedded import ray_internals
from tests.waiting import until

pytestmark = pytest.mark.usefixtures("cluster")


def test_free_resources_are_by_node_and_follow_a_placement_group_that_is_known_by_its_id():
    node = ray.get_runtime_context().get_node_id()
    until(lambda: ray_internals.free_resources()[node].get("CPU") == 8, "an idle cluster")
    group = ray.util.placement_group([{"CPU": 3}])
    assert group.wait(120)
    until(lambda: ray_internals.free_resources()[node]["CPU"] == 5, "the reservation")

    ray.util.remove_placement_group(ray_internals.placement_group_of(group.id.hex()))

    until(lambda: ray_internals.free_resources()[node]["CPU"] == 8, "its release")


def test_a_reservation_that_is_released_as_it_is_granted_leaves_nothing_held():
    calls, node = RayCalls(), ray.get_runtime_context().get_node_id()
    for number in range(300):
        id = calls.reserve(f"brief-{number}", {"CPU": 0.01}, node)
        ray_internals.free_resources()  # which takes about as long as the node's answer
        calls.release(id)

    until(lambda: ray_internals.free_resources()[node]["CPU"] == 8, "every release")


def test_a_notice_is_posted_listed_and_removed():
    ray_internals.post_notice("a-node", now := time.time(), 5)
    assert ray_internals.posted_notices()["a-node"] == [now, 5]
    ray_internals.remove_notice("a-node")
    assert "a-node" not in ray_internals.posted_notices()


def test_a_node_that_is_not_drained_is_not_listed_as_draining():
    assert ray.get_runtime_context().get_node_id() not in ray_internals.draining_nodes()


def test_ray_keeps_to_loopback_only_when_it_is_told_to(monkeypatch):
    from ray._private import ray_constants, services

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with ray_internals.loopback_only():
        assert services.resolve_ip_for_localhost("127.0.0.1") == "127.0.0.1"
    assert ray_constants.ENABLE_RAY_CLUSTER


@pytest.mark.slow
def test_a_pipeline_gives_its_blocks_and_a_split_has_a_coordinator_that_shuts_down():
    from relight.runtime.datasets import ray_data_internals

    dataset = ray.data.range(6, override_num_blocks=2)
    pipeline = ray_data_internals.Pipeline(dataset)
    assert [len(block) for block in ray.get(list(pipeline.blocks()))] == [3, 3]
    pipeline.shut_down()

    coordinator = ray_data_internals.split_coordinator(dataset.streaming_split(1)[0])
    assert ray.get(coordinator.shutdown_executor.remote()) is None
    ray.kill(coordinator)
