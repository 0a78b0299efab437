"""Faults that crash nothing: a flipped bit, and a NaN."""

import pytest
import torch

import relight
from relight.flows.policies import scaling
from relight.run.model import now

pytestmark = pytest.mark.plain

PROGRAM = """
    import torch

    def train(config):
        torch.manual_seed(0)
        inputs = torch.randn(60, 4)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        sampler, state = relight.Sampler(60, 6), relight.State(model=model, optimizer=optimizer)
        for step in state.steps(20):
            batch = inputs[sampler.indices(step)]
            loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            is_struck = step == 12 and any(on(*each) for each in config.get("at", []))
            (loss * (config.get("factor", 1) if is_struck else 1)).backward()
            optimizer.step()
            if is_struck:
                note(struck=True)
                if config.get("flips"):
                    model.module.weight.data.view(torch.int32)[0, 2] ^= 1 << 3
                model.module.weight.data += config.get("adds", 0)
"""
SETTINGS = {"backend": "gloo", "checkpoint": {"every_steps": 5}}


def assert_ends_as_unbroken(project, run, workers):
    project.run_id += "-unbroken"
    unbroken = project.run(project.job(PROGRAM, workers=workers, **SETTINGS))
    ours, theirs = (relight.State.read(each.checkpoints[-1], "model") for each in (run, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
def test_a_flipped_bit_is_found_by_the_next_checkpoint_and_its_node_is_blamed(project):
    config = {"at": [[1, 1]], "flips": True}
    run = project.run(project.job(PROGRAM, workers=3, config=config, **SETTINGS))

    first, second = run.attempts
    assert len(project.notes("struck")) == 1
    assert (first.error.type, first.error.rank) == ("ReplicaCorrupted", 1)
    assert "the model of rank 1 differed from the others' at step 15" in first.error.message
    assert (second.from_step, second.restored_from, run.status) == (10, "storage", "FINISHED")
    assert scaling.avoided_nodes(run, first.ended_at) == {first.error.node}
    assert_ends_as_unbroken(project, run, 3)


@pytest.mark.slow
def test_a_difference_that_comes_back_is_the_programs_and_costs_no_retry(project):
    config, failure = {"at": [[0, 1], [0, 2]], "adds": 0.5}, {"max_failures": 0}
    run = project.run(project.job(PROGRAM, workers=2, config=config, failure=failure, **SETTINGS))

    first, second = run.attempts
    assert (first.error.type, second.from_step, run.status) == ("ReplicasDiffer", 10, "FINISHED")
    ours, theirs = (relight.State.read(run.checkpoints[-1], "model", rank=each) for each in (0, 1))
    torch.testing.assert_close(ours["weight"], theirs["weight"] + 0.5)


@pytest.mark.slow
def test_a_nan_that_does_not_come_back_is_the_hardwares(project):
    config, failure = {"at": [[0, 1]], "factor": 1e25}, {"replay_divergence": True}
    run = project.run(project.job(PROGRAM, config=config, failure=failure, **SETTINGS))

    assert [(a.from_step, a.diverged_at) for a in run.attempts] == [(0, 15), (10, None)]
    assert "exp_avg_sq" in run.attempts[0].error.message
    assert ["is suspect" in warning for warning in project.watcher.warnings] == [True]
    twice = run.model_copy(update={"attempts": (run.attempts[0], *run.attempts)})
    assert scaling.avoided_nodes(twice, now()) == set(run.attempts[0].nodes)
    assert_ends_as_unbroken(project, run, 1)


def test_a_nan_that_comes_back_is_the_datas_or_the_codes(project):
    config, failure = {"at": [[0, 1], [0, 2]], "factor": 1e25}, {"replay_divergence": True}
    run = project.run(project.job(PROGRAM, config=config, failure=failure, **SETTINGS))

    assert (run.status, len(run.attempts), run.saved_step) == ("ERRORED", 2, 10)
    assert "the cause is the data or the code" in run.error.message
