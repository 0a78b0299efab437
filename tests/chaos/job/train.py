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
SAMPLES = 101
BALLAST_FLOATS = 2_200_000
"""Enough that each save is a multipart upload."""


def train(config):
    context, shared = relight.context(), Path(config["shared"])
    who = {"run": context.run_id, "attempt": context.attempt, "rank": context.rank}

    def note(**fields):
        weights = zlib.crc32(b"".join(w.detach().numpy().tobytes() for w in model.parameters()))
        with (shared / "notes").open("a") as notes:
            notes.write(json.dumps({**who, "weights": weights, **fields}) + "\n")

    torch.manual_seed(0)
    data = torch.randn(SAMPLES, 9, dtype=torch.float64)
    layers = torch.nn.Linear(8, 32), torch.nn.Dropout(config["dropout"]), torch.nn.Tanh()
    model = DistributedDataParallel(torch.nn.Sequential(*layers, torch.nn.Linear(32, 1)).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
    ballast = torch.nn.ParameterList([torch.ones(BALLAST_FLOATS)])
    sampler = relight.Sampler(SAMPLES, global_batch_size=21)
    state = relight.State(model=model, optimizer=optimizer, ballast=ballast)
    whole = bool((ballast[0] == 1).all())
    note(restored=state.step, whole=whole, pid=os.getpid(), node=context.node_id)

    for step in state.steps(config["steps"]):
        if not (shared / "hurry").exists():
            time.sleep(STEP_S)
        rows = data[indices := sampler.indices(step)]
        loss = (model(rows[:, :8]) - rows[:, 8:]).square().mean() * sampler.weight(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        note(step=step, indices=list(map(int, indices)))
        relight.report({"loss": loss}, step=step)
