"""How long an attempt waits for what, on the simulation's clock."""

import pytest

from relight import bounds
from tests.runtime.controller.made_up_worker import Program
from tests.runtime.controller.simulation import STALL_S, World

LONG = Program(steps=200, step_s=0.5, saves="State", notices_dead_peers=True)
SEEDS = range(10)


def ended(seed, *faults, program=LONG):
    world = World(seed, [("Running", at_s, fault) for at_s, fault in faults], program, size=3).run()
    assert [fault for _, fault, _ in world.struck] == [fault for _, fault in faults]
    return world, world.records[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cancel_gives_up_on_a_hanging_rank_after_its_grace_period(seed):
    world, record = ended(seed, (3, "hang"), (4, "cancel"))
    assert record.outcome == "cancelled"
    assert STALL_S - 3 < world.now - world.cancel.at < bounds.CANCEL_STORAGE_S


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cancel_gives_up_an_upload_that_hangs_and_says_which_steps_are_lost(seed):
    world = World(seed, [("Running", 3, "cancel")], LONG, size=3)
    world.storage_s = 1e6
    record = world.run().records[0]
    assert record.outcome == "cancelled"
    assert "no save was stored in time, so steps 1 to" in record.note
    assert bounds.CANCEL_UPLOAD_S < world.now - world.cancel.at < bounds.CANCEL_STORAGE_S


@pytest.mark.parametrize("seed", SEEDS)
def test_a_hang_is_a_stall_that_names_the_rank_that_is_not_in_the_collective(seed):
    world, record = ended(seed, (3, "hang"))
    assert (record.error.type, record.error.rank) == ("Stalled", world.struck[0][2])
    assert world.now > STALL_S


@pytest.mark.parametrize("seed", SEEDS)
def test_a_lost_cluster_outranks_the_workers_that_go_with_it(seed):
    _, record = ended(seed, (3, "lose_cluster"))
    assert (record.outcome, record.error.type) == ("failed", "ClusterLost")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_node_that_dies_after_its_notice_is_no_failure(seed):
    world = World(seed, [("Running", 3, "notice"), ("Stopping", 0, "lose_worker")], LONG, size=1)
    record = world.run().records[0]
    assert (record.outcome, record.error.type) == ("preempted", "WorkerLost")


@pytest.mark.parametrize("seed", SEEDS)
def test_trainers_that_cannot_be_asked_to_save_are_stopped_at_their_next_save(seed):
    world, record = ended(seed, (3, "grow"), program=LONG._replace(saves="own"))
    assert record.outcome == "resized"
    assert world.commits[-1].step == world.workers[0].offered[-1] < LONG.steps
