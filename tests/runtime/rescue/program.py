"""A loop with all that makes a rescue hard, which can fail in any phase of a step."""

import copy
import json
import os
import signal
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import relight
from relight.training.state.fingerprints import fingerprint
from tests.waiting import until

STEPS_AN_ATTEMPT = 4
"""Each fault strikes in this step of its attempt."""


class Count:
    def __init__(self):
        self.large_losses = 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def train(config):
    """`faults` has a (phase, rank or pair, how) for each attempt, and `has` the loop's features."""
    context, has = relight.context(), set(config["has"])
    torch.manual_seed(0)
    layers = nn.Linear(8, 160), nn.BatchNorm1d(160), nn.Dropout(0.3), nn.Linear(160, 160)
    model, is_hsdp = nn.Sequential(*layers), "hsdp" in has
    if is_hsdp:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        fully_shard(layers[3], mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    halves = [layers[:2], layers[2:]] if "two optimizers" in has else [layers]
    optimizers = [
        torch.optim.AdamW(nn.ModuleList(half).parameters(), fused=not is_hsdp) for half in halves
    ]
    schedule = torch.optim.lr_scheduler.StepLR(optimizers[0], 3, 0.9)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=not is_hsdp)
    objects = {"model": model, "schedule": schedule, "scaler": scaler}
    objects |= {f"optimizer{n}": optimizer for n, optimizer in enumerate(optimizers)}
    if has & {"ema", "momentum encoder"}:
        objects["average"] = average = copy.deepcopy(layers[3]).requires_grad_(False)
    if "count" in has:
        objects["count"] = count = Count()
    torch.manual_seed(context.rank + 1)
    state = relight.State(**objects)
    fault_step = state.step + STEPS_AN_ATTEMPT
    fault = [*config["faults"][context.attempt - 1 :], None][0]

    def at(phase):
        if fault and step == fault_step and fault[0] == phase:
            if context.rank == fault[1]:
                fail(fault[2], step, config["folder"])
            elif isinstance(fault[1], list) and context.rank in fault[1]:
                die_together(step, config["folder"], is_first=context.rank == fault[1][0])
        if fault and "flipped bit" in has and (phase, step, context.rank) == ("after", 3, 0):
            optimizers[0].state[layers[3].weight]["exp_avg"].data.view(torch.int32)[77, 77] ^= (
                1 << 20
            )

    def follow():
        for ours, theirs in zip(average.parameters(), layers[3].parameters(), strict=True):
            ours.data.lerp_(theirs.data, 0.1)

    layers[2].register_forward_hook(lambda *_: at("forward"))
    layers[2].register_full_backward_pre_hook(lambda *_: at("backward"))
    optimizers[0].register_step_post_hook(lambda *_: at("update"))
    for step in state.steps(config["steps"], seed=config.get("seed")):
        dist.barrier()  # so that every rank has finished the step before
        at("data")
        if "momentum encoder" in has:
            follow()
        model.zero_grad()
        for part in range(2):
            with nullcontext() if part or is_hsdp else model.no_sync():
                loss = (model(torch.randn(4, 8)) - 1).square().mean()
                scaler.scale(loss).backward()
            if "count" in has:
                count.large_losses += int(loss > 1.3)
        at("all-reduce")
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        schedule.step()
        if "ema" in has:
            follow()
        if "no_grad" in has:
            with torch.no_grad():
                model(torch.randn(4, 8))
        at("after")
        if step == 1:
            state.save()
    ends = {name: fingerprint(each.state_dict()) for name, each in objects.items()}
    Path(config["folder"], f"end-{context.rank}").write_text(json.dumps(ends))


def die_together(step, folder, *, is_first):
    """The first rank kills both, so that the second cannot serve as a survivor meanwhile."""
    second = Path(folder, f"second-victim-{relight.context().attempt}")
    if not is_first:
        second.symlink_to(str(os.getpid()))
        threading.Event().wait()
    until(second.is_symlink)
    fail("kill", step, folder, also=[int(os.readlink(second))])


def fail(how, step, folder, also=()):
    with open(Path(folder, "faults"), "a") as faults:
        faults.write(f"{step}\n")
    if how == "raise":
        raise ValueError("on purpose")
    if how == "exit":
        raise SystemExit(3)
    if how == "hang":
        time.sleep(600)
    if how == "lose the node":
        os.kill(int(os.environ["RELIGHT_TEST_WORKER_PID"]), signal.SIGKILL)
    for pid in *also, os.getpid():
        os.kill(pid, signal.SIGKILL)
