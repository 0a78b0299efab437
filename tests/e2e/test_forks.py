"""Runs that start from another's checkpoint."""

import shutil

import pytest
import torch

import relight

pytestmark = pytest.mark.plain

DROPOUT = """
    import torch

    def train(config):
        torch.manual_seed(0)
        inputs = torch.randn(64, 4)
        model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        sampler, state = relight.Sampler(64, 8), relight.State(model=model, optimizer=optimizer)
        for step in state.steps(20):
            if step == 15 and on(0) and config.get("dies"):
                relight.delete(config["storage"], config["dies"])
                die()
            optimizer.zero_grad()
            model(inputs[sampler.indices(step)]).square().mean().backward()
            optimizer.step()
"""


@pytest.mark.slow
def test_a_fork_ends_as_its_parent_did_and_outlives_what_it_came_from(project, tmp_path):
    settings = {"backend": "gloo", "checkpoint": {"keep": 1, "keep_every": 10, "rescue": False}}
    parent = project.run(project.job(DROPOUT, **settings))
    expected = relight.State.read(parent.checkpoints[-1], "model")
    relight.promote(project.storage, parent.run_id, step=10)
    folder = relight.fetch(project.storage, parent.run_id, tmp_path / "fetched", step=10)
    deleting = {"dies": parent.run_id, "storage": project.storage}

    for source, config in [(f"{parent.run_id}@10", deleting), ("train@latest", {}), (folder, {})]:
        project.run_id += "-f"
        job = project.job(DROPOUT, start_from=str(source), config=config, **settings)
        fork = project.run(job)

        assert {attempt.from_step for attempt in fork.attempts} == {fork.parent.step} == {10}
        assert len(fork.attempts) == 1 + bool(config)
        weights = relight.State.read(fork.checkpoints[-1], "model")
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert project.read(parent.run_id) is None

    shutil.rmtree(folder)
    assert project.run(job, from_step=10).status == "FINISHED"
