"""The job that the faults strike. It keeps its own record of all that it does."""

import json
import os
import time
import zlib
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

import relight

STEP_S = 0.1
SCORE_S = 2
SAMPLES = 101


def train(config):
    context, shared = relight.context(), Path(config["shared"])
    who = {"run": context.run_id, "attempt": context.attempt, "rank": context.rank}

    def note(**fields):
        _note(shared, **who, weights=_crc(model.parameters()), **fields)

    _note(shared, **who, forked=True, pid=os.getpid())
    torch.manual_seed(0)
    data = torch.randn(SAMPLES, 9, dtype=torch.float64)
    layers = torch.nn.Linear(8, 32), torch.nn.Dropout(config["dropout"]), torch.nn.Tanh()
    model = DistributedDataParallel(torch.nn.Sequential(*layers, torch.nn.Linear(32, 1)).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
    ballast = torch.nn.ParameterList([torch.ones(config["ballast_mb"] << 18)])
    sampler = relight.Sampler(SAMPLES, global_batch_size=21)
    state = relight.State(model=model, optimizer=optimizer, ballast=ballast)
    whole = bool((ballast[0] == 1).all())
    note(restored=state.step, whole=whole, pid=os.getpid(), node=context.node_id)
    Path(f"began-{context.attempt}-{context.rank}").write_text(context.run_id)
    flip = shared / f"flip-{context.run_id}-{context.attempt}-{context.rank}"

    for step in state.steps(config["steps"], seed=0):
        if not (shared / "hurry").exists():
            time.sleep(STEP_S)
        rows = data[indices := sampler.indices(step)]
        loss = (model(rows[:, :8]) - rows[:, 8:]).square().mean() * sampler.weight(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if flip.exists():
            layers[0].weight.data.view(torch.int64)[17, 3] ^= 1 << 40
            flip.unlink()
        note(step=step, indices=list(map(int, indices)))
        relight.report({"loss": loss}, step=step)


def score(checkpoint, config):
    _note(config["shared"], scoring=checkpoint.step, pid=os.getpid())
    time.sleep(SCORE_S)
    return {"weights": _crc(relight.State.read(checkpoint, "model").values())}


def _crc(tensors):
    return zlib.crc32(b"".join(each.detach().numpy().tobytes() for each in tensors))


def _note(shared, **fields):
    with Path(shared, "notes").open("a") as notes:
        notes.write(json.dumps(fields) + "\n")
