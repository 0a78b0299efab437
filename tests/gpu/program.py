"""Training functions that run on the rank's device, whether that is a GPU or the CPU."""

import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import relight
from relight.training.state.fingerprints import fingerprint

WIDTH = 1280
"""Enough state for its copy to be overlapped."""


def train(config):
    """`faults` has a (step, rank) for each attempt, at which that rank is killed."""
    context, device = relight.context(), relight.context().device
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    if config.get("compiler"):
        model = torch.compile(model, backend=config["compiler"])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(1 + context.rank)
    state = relight.State(model=model, optimizer=optimizer)
    fault = [*config["faults"][context.attempt - 1 :], None][0]
    for step in state.steps(config["steps"]):
        dist.all_reduce(torch.zeros(1))  # so that every rank has finished the step before
        with torch.autocast(device.type, torch.bfloat16):
            loss = (model(torch.randn(8, WIDTH, device=device)) - 1).square().mean()
        if fault == [step, context.rank]:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        relight.report({"loss": loss}, step=step)
    note(
        config,
        state=fingerprint([model.state_dict(), optimizer.state_dict()]),
        loss=loss.item(),
        overlaps=state._progress._saver._overlap.is_safe,
        backends=dist.get_backend_config(),
    )


def index_out_of_range(config):
    """On a GPU this is a device-side assert, which no later line waits for."""
    device = relight.context().device
    index = torch.tensor([5 if relight.context().attempt < 3 else 0], device=device)
    torch.zeros(2, device=device)[index]


def report_behind_queued_work(config):
    device = relight.context().device
    loss = torch.ones((), device=device)
    relight.report({"loss": loss + 1}, step=1)  # the first pins memory and loads kernels
    if device.type == "cuda":
        torch.cuda._sleep(5_000_000_000)  # cycles
    relight.report({"loss": loss + 1}, step=2)
    is_busy = device.type == "cuda" and not torch.cuda.current_stream().query()
    loss.zero_()
    default = torch.empty(0, device=device.type).device
    note(config, is_busy=is_busy, default=str(default), own=str(device))


def note(config, **facts):
    Path(config["folder"], f"rank-{relight.context().rank}").write_text(json.dumps(facts))
