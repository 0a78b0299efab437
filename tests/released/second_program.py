"""A user's program that makes the calls that the second release added. It wrote that fixture.

Its sums are exact on any CPU. Run as a script, it keeps a count in a file of its own.
"""

import os
import signal
import sys
from pathlib import Path

import relight


@relight.cached
def load(rows):
    return list(range(rows))


def train(config):
    import torch

    context, rows = relight.context(), load(16)
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.5)
    sampler, seen = relight.Sampler(len(rows), global_batch_size=4), Count()
    state = relight.State(model=model, optimizer=optimizer, seen=seen)
    for step in state.steps(config["steps"], seed=0):
        if (step, context.attempt, context.rank) == (config.get("kill_at"), 1, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        batch = [rows[index] for index in sampler.indices(step)]
        inputs = torch.tensor(batch, dtype=torch.float32)[:, None]
        optimizer.zero_grad()
        (model(inputs).mean() * sampler.weight(step)).backward()
        optimizer.step()
        seen.total += sum(batch)
        relight.report({"weight": model.module.weight.item(), "seen": seen.total}, step=step)


class Count:
    """State that differs by rank."""

    total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def score(checkpoint, config):
    return {"error": relight.State.read(checkpoint, "model")["weight"].item()}


def trial(config):
    state = relight.State()
    for step in state.steps(2):
        state.save({"loss": config["x"] / step})


if __name__ == "__main__":
    count = Path("count.txt")
    count.write_text(str(int(count.read_text() if count.exists() else 0) + int(sys.argv[1])))
