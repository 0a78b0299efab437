"""A run that was killed, or resized, ends like one that never was."""

import random

import pytest
import torch

pytestmark = pytest.mark.plain

TRAIN = """
    import random, torch
    from torch.nn.parallel import DistributedDataParallel

    class Noisy(torch.utils.data.Dataset):
        data = torch.randn(101, 9, generator=torch.Generator().manual_seed(0))

        def __len__(self):
            return 101

        def __getitem__(self, index):
            return index, self.data[index] + 0.1 * torch.randn(9) * random.random()

    def train(config):
        context = relight.context()
        torch.manual_seed(context.rank)
        layers = [torch.nn.Linear(8, 32), torch.nn.Dropout(config["dropout"]), torch.nn.Tanh()]
        model = DistributedDataParallel(torch.nn.Sequential(*layers, torch.nn.Linear(32, 1)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.9)
        sampler = relight.Sampler(101, global_batch_size=20)
        state = relight.State(model=model, optimizer=optimizer, scheduler=scheduler)
        batches = iter(sampler.loader(Noisy(), after=state.step, num_workers=config["loaders"]))
        for step in state.steps(config["steps"]):
            indices, rows = next(batches)
            loss = (model(rows[:, :8]) - rows[:, 8:]).square().mean() * sampler.weight(step)
            optimizer.zero_grad()
            (loss * (float("nan") if step == config.get("diverge_at") else 1)).backward()
            kills = config.get("kills", [])
            if [context.attempt, context.rank, step] in kills:
                die()
            optimizer.step()
            scheduler.step()
            note(step=step, indices=indices.tolist(), run=context.run_id)
            if step == config.get("stop_at"):
                raise ValueError("time to resize")
"""


def weights(run):
    return torch.load(f"{run.checkpoints[-1].url}/model.pt", weights_only=True)


def job(project, workers, **config):
    return project.job(
        TRAIN,
        workers=workers,
        backend="gloo",
        config={"steps": 24, "dropout": 0.2, "loaders": 1, **config},
        checkpoint={"every_steps": 1},
        failure={"max_failures_without_progress": 9, "fatal": ["ValueError"]},
    )


@pytest.mark.parametrize("workers", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_run_killed_many_times_ends_bit_for_bit_like_an_unbroken_one(project, workers):
    unbroken = project.run(job(project, workers))
    chance = random.Random(workers)
    # An epoch has 6 steps: mid-epoch, on an epoch's last step, on its first, and anywhere.
    steps = [3, 6, 13, chance.randint(15, 19), chance.randint(21, 24)]
    kills = [[attempt, chance.randrange(workers), step] for attempt, step in enumerate(steps, 1)]
    project.run_id += "-killed"

    killed = project.run(job(project, workers, kills=kills))

    assert len(project.notes("died")) == 5
    assert [attempt.outcome for attempt in killed.attempts] == ["failed"] * 5 + ["finished"]
    assert all(attempt.from_step > 0 for attempt in killed.attempts[1:])
    torch.testing.assert_close(weights(killed), weights(unbroken), rtol=0, atol=0)


@pytest.mark.slow
def test_a_resized_run_sees_each_sample_once_and_ends_within_rounding(project):
    plain = {"dropout": 0, "loaders": 0}
    unbroken = project.run(job(project, 1, **plain))
    project.run_id += "-resized"

    project.run(job(project, 4, stop_at=4, **plain))
    project.run(job(project, 2, stop_at=15, **plain))
    resized = project.run(job(project, 3, **plain))

    assert [attempt.workers for attempt in resized.attempts] == [4, 2, 3]
    resumed_from = [attempt.from_step for attempt in resized.attempts[1:]] + [24]
    notes = project.notes("indices", run=project.run_id)
    counted = [note for note in notes if note["step"] <= resumed_from[note["attempt"] - 1]]
    for epoch in range(4):
        seen = [i for note in counted if (note["step"] - 1) // 6 == epoch for i in note["indices"]]
        assert sorted(seen) == list(range(101))
    torch.testing.assert_close(weights(resized), weights(unbroken), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_diverged_weights_never_displace_the_last_finite_checkpoint(project):
    run = project.run(job(project, 2, diverge_at=9, loaders=0))

    assert (run.status, len(run.attempts), run.checkpoints[-1].step) == ("ERRORED", 1, 8)
    assert "diverged" in run.error.message
    assert f"relight resume {run.run_id}" in run.error.message
    assert all(weight.isfinite().all() for weight in weights(run).values())
