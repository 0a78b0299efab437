"""One short trial, as a relight job and as a Ray Tune driver: `python trials.py FOLDER [--reuse]`.

Each notes its steps in a file, from which the harness learns whom to kill.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch

STEPS, SAVE_EVERY, PARALLEL = 600, 100, 2
RATES = [10 ** (-4 + n / 8) for n in range(16)]


def set_up(lr):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    return model, torch.optim.AdamW(model.parameters(), lr=lr)


def take_step(model, optimizer, step, config):
    inputs = torch.randn(512, 64, generator=torch.Generator().manual_seed(step))
    loss = (model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        with Path(config["folder"], "steps").open("a") as notes:
            notes.write(f"{os.getpid()} {config['lr']} {step}\n")
    return {"loss": loss.item()}


def under_relight(config):
    import relight

    model, optimizer = set_up(config["lr"])
    state = relight.State(model=model, optimizer=optimizer)
    for step in state.steps(STEPS):
        metrics = take_step(model, optimizer, step, config)
        if step % SAVE_EVERY == 0:
            state.save(metrics)


def under_tune(config):
    from ray import tune

    (model, optimizer), done = set_up(config["lr"]), 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, moments, done = torch.load(f"{folder}/state.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(done + 1, STEPS + 1):
        metrics = take_step(model, optimizer, step, config)
        if step % SAVE_EVERY == 0:
            with tempfile.TemporaryDirectory() as folder:
                torch.save((model.state_dict(), optimizer.state_dict(), step), f"{folder}/state.pt")
                tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def drive_tune(folder, reuse):
    """To `reuse` actors is not Tune's default, and spares each trial its imports."""
    import ray
    from ray import tune

    ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False)
    if tune.Tuner.can_restore(path := f"{folder}/runs/sweep"):
        tuner = tune.Tuner.restore(path, under_tune, resume_errored=True)
    else:
        tuner = tune.Tuner(
            under_tune,
            param_space={"lr": tune.grid_search(RATES), "folder": folder},
            tune_config=tune.TuneConfig(max_concurrent_trials=PARALLEL, reuse_actors=reuse),
            run_config=tune.RunConfig(
                name="sweep",
                storage_path=f"{folder}/runs",
                failure_config=tune.FailureConfig(max_failures=3),
                verbose=0,
            ),
        )
    assert not tuner.fit().num_errors


if __name__ == "__main__":
    drive_tune(sys.argv[1], "--reuse" in sys.argv)
