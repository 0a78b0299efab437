"""A loop whose state is large enough for its copies to overlap the next step."""

import json
import os
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import relight
from relight.training.session import current
from relight.training.state.fingerprints import fingerprint
from tests.runtime.rescue.program import fail

WIDTH = 1700


def train(config):
    """`faults` says how rank 1 fails in each attempt: at `fault_step`, or after two snapshots."""
    context, session, folder = relight.context(), current(), Path(config["folder"])
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), first := nn.Linear(WIDTH, WIDTH)
    )
    if config.get("sharded"):
        fully_shard(model, mesh=init_device_mesh("cpu", (context.world_size,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=not config.get("sharded"))
    objects = {"model": model, "optimizer": optimizer}
    batches = iter(torch.utils.data.DataLoader(range(99))) if config.get("omits") else None
    torch.manual_seed(context.rank + 1)
    state = relight.State(**objects)
    how = [*config["faults"][context.attempt - 1 :], None][0]
    edited, take = threading.Event(), session.snapshot
    session.copied = []  # not in a variable, which a resume would put back

    def snapshot(files, step, *rest):
        is_overlapped = threading.current_thread() is not threading.main_thread()
        if is_overlapped and step + 1 == config.get("edit_step"):
            edited.wait()
        take(files, step, *rest)
        session.copied.append(step)
        with (folder / "copied").open("a") as notes:
            notes.write(json.dumps([context.attempt, context.rank, step, is_overlapped]) + "\n")

    session.snapshot = snapshot
    session.fault_step = state.step + config.get("fault_step", 10**6)
    for step in state.steps(config["steps"], seed=config.get("seed")):
        if step == config.get("edit_step"):
            first.weight.data[100, 100] += 1
            edited.set()
        if batches is not None:
            next(batches)
        dist.barrier()
        if how and context.rank == 1 and step == session.fault_step:
            fail(how, step, folder)
        if how and "fault_step" not in config:
            time.sleep(0.4)  # snapshots come by the clock
        optimizer.zero_grad()
        (model(torch.randn(2, WIDTH)) - 1).square().mean().backward()
        optimizer.step()
        if len(session.copied) >= 2 and "fault_step" not in config:
            session.fault_step = min(session.fault_step, step + 1)
        if step == 1:
            state.save()
        relight.report({"pid": os.getpid()}, step=step)
    ends = {name: fingerprint(each.state_dict()) for name, each in objects.items()}
    (folder / f"end-{context.rank}").write_text(json.dumps(ends))
