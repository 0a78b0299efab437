"""A user's program that makes each of the first release's calls. It wrote that release's fixture.

Its sums are exact on any CPU.
"""

import tempfile
from pathlib import Path

import torch

import relight


def train(config):
    context, sampler = relight.context(), relight.Sampler(16, global_batch_size=4)
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    state = relight.State(model=model, optimizer=optimizer)
    if (promoted := relight.baseline()) and context.rank == 0:
        print(f"to beat: step {promoted.step}, in {sorted(promoted.files)[0]}")
    for step in state.steps(config["steps"]):
        inputs = torch.tensor(list(sampler.indices(step)), dtype=torch.float32)[:, None]
        optimizer.zero_grad()
        (model(inputs).mean() * sampler.weight(step)).backward()
        optimizer.step()
        relight.heartbeat()
        relight.report({"weight": model.module.weight.item()}, step=step)


def by_hand():
    checkpoint = relight.restore()
    step = int((checkpoint.path / "step").read_text()) if checkpoint else 0
    for batch in relight.dataset("rows").iter_batches(batch_size=2):
        step += 1
        if relight.should_save(step):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(step))
                relight.save(folder, step=step, metrics={"rows": len(batch["id"])})


def rows():
    import ray.data

    return ray.data.range(6)


def callback(event: relight.Event):
    print(f"heard of {event.kind}")
