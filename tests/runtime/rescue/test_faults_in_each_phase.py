"""Real workers and trainers: whenever a rank fails, the run ends as an unbroken one does."""

import json
from functools import partial
from pathlib import Path

import pytest

import relight
from tests import plain_cluster
from tests.runtime.rescue import program
from tests.training.ranks import on_ranks

BEFORE_THE_ALL_REDUCE = "data", "forward", "backward"
PHASES = *BEFORE_THE_ALL_REDUCE, "all-reduce", "update", "after"


@pytest.fixture
def struck(tmp_path, monkeypatch, pytestconfig):
    """Runs the program with faults. Gives each fault's attempt, and the steps that it cost."""
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))

    def run(workers, faults, stall_timeout_s=None, nodes=None, **config):
        config["steps"] = program.STEPS_AN_ATTEMPT * (len(faults) + 1)
        (unbroken := tmp_path / "unbroken").mkdir()
        settings = config | {"faults": [], "folder": str(unbroken)}
        on_ranks(partial(program.train, settings), unbroken, workers)
        job = relight.Job(
            entrypoint=f"{program.__file__}:train",
            workers=workers,
            storage=str(tmp_path / "runs"),
            checkpoint={"every_steps": 1000},
            failure={"stall_timeout_s": stall_timeout_s},
            config=config | {"faults": faults, "folder": str(tmp_path)},
        ).anchored(Path(program.__file__).parent)
        run = plain_cluster.run(job, "struck", max_attempts=len(faults) + 1, nodes=nodes)
        attempts = run.attempts

        steps = list(map(int, (tmp_path / "faults").read_text().split()))
        assert [a.outcome for a in attempts] == ["failed"] * len(faults) + ["finished"]
        for end in (f"end-{rank}" for rank in range(workers)):
            assert json.loads((tmp_path / end).read_text()) == json.loads(
                (unbroken / end).read_text()
            )
        costs = [
            step - 1 - after.from_step for step, after in zip(steps, attempts[1:], strict=True)
        ]
        return attempts, costs

    return run


def test_a_kill_before_the_all_reduce_costs_no_step_and_a_later_one_no_bit(struck):
    faults = [[phase, rank, "kill"] for rank in (0, 1) for phase in PHASES]
    attempts, costs = struck(2, faults, has=["ema", "count"])

    for (phase, victim, _), attempt, after, cost in zip(
        faults, attempts, attempts[1:], costs, strict=False
    ):
        if phase in BEFORE_THE_ALL_REDUCE or after.restored_from == "peer":
            assert cost == 0 and after.restored_from == "peer"
            assert attempt.note == f"step {after.from_step} was rescued from rank {1 - victim}"
        else:
            assert f"rank {victim} left no record of step" in attempt.note


@pytest.mark.slow
def test_at_three_ranks_a_step_that_any_rank_did_not_finish_is_done_again(struck):
    unfinished = [["after", 1, "raise"], ["after", 0, "kill"], ["update", 2, "kill"]]
    faults = [*unfinished, ["forward", 0, "kill"], ["backward", 0, "raise"], ["data", 1, "exit"]]
    faults += [["forward", 1, "hang"]]
    attempts, costs = struck(3, faults, stall_timeout_s=10, seed=7, has=["ema", "two optimizers"])

    notes = [attempt.note for attempt in attempts]
    assert min(costs[:3]) >= 0, notes  # a cost of -1 is a step that the fault's rank never ended
    assert set(costs[3:]) == {0}, "\n".join(map(str, notes))
    assert {attempt.restored_from for attempt in attempts[4:]} == {"peer"}
    assert attempts[-2].error.type == "Stalled"


@pytest.mark.slow
def test_hsdp_is_rescued_by_one_survivor_for_each_shard(struck):
    """Ranks 0 and 2 hold one shard, and ranks 1 and 3 the other."""
    early = [["data", 0, "lose the node"], ["forward", 1, "kill"], ["backward", [0, 3], "kill"]]
    late = [["update", 2, "kill"], ["forward", [1, 3], "kill"]]
    attempts, costs = struck(4, early + late, nodes=list("aabb"), has=["hsdp", "count"])

    assert attempts[0].error.type == "WorkerLost"
    assert [each.note for each in attempts[:3]] == [
        "step 3 was rescued from ranks 1, 2",
        "step 6 was rescued from ranks 0, 3",
        "step 9 was rescued from ranks 1, 2",
    ]
    assert costs[:3] == [0, 0, 0] and costs[3] >= 0
    assert attempts[5].restored_from != "peer"
    assert "no survivor held the shard of ranks 1, 3" in attempts[4].note


@pytest.mark.slow
def test_a_lone_rank_that_raises_rescues_itself_unless_its_update_has_begun(struck):
    attempts, costs = struck(1, [["backward", 0, "raise"], ["update", 0, "raise"]], has=[])

    assert costs[0] == 0 and attempts[1].restored_from == "peer"
    assert attempts[2].restored_from != "peer"
    assert costs[1] == 0 or "as it was in the middle of an update" in attempts[1].note


@pytest.mark.slow
def test_a_momentum_encoder_is_found_out_and_the_next_source_serves(struck):
    faults = [[phase, 1, "kill"] for phase in PHASES]
    attempts, _ = struck(2, faults, seed=7, has=["momentum encoder"])

    assert {each.restored_from for each in attempts[1:]} <= {"memory", "storage"}
    assert all("average changes before the optimizer's step" in a.note for a in attempts[:-1])


def test_survivors_that_disagree_are_not_rescued(struck):
    (first, second), _ = struck(3, [["forward", 2, "kill"]], has=["flipped bit"], seed=1)
    assert "the surviving ranks' weights or optimizer state differ" in first.note
    assert second.from_step == 1


@pytest.mark.slow
def test_each_rank_keeps_its_own_buffers_where_ddp_skips_the_next_broadcast(struck):
    attempts, _ = struck(2, [["forward", 1, "kill"]], seed=7, has=["no_grad"])

    assert attempts[1].restored_from == "peer"
