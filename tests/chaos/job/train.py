"""The job that the faults strike. It keeps its own record of all that it does."""

import json
import os
import sys
import time
import zlib
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

import relight

STEP_S = 0.1
SCORE_S = 2
SAMPLES = 101


class Tally:
    """Each rank's own, so that a resume at another size cannot be exact."""

    total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def train(config):
    context, shared, tally = relight.context(), Path(config["shared"]), Tally()
    who = {"run": context.run_id, "attempt": context.attempt, "rank": context.rank}

    def note(**fields):
        weights = (p.full_tensor() if config["is_sharded"] else p for p in model.parameters())
        _note(shared, **who, weights=_crc(weights), tally=tally.total if own else None, **fields)

    _note(shared, **who, forked=True, pid=os.getpid())
    torch.manual_seed(0)
    data = torch.randn(SAMPLES, 10, dtype=torch.float64)
    model = _model(config, context.world_size)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
    ballast = torch.nn.ParameterList([torch.zeros(config["ballast_mb"] << 18)])
    pages = ballast[0].data[::1024]  # each holds the step, so that a stale page shows
    sampler = relight.Sampler(SAMPLES, global_batch_size=21)
    own = {"tally": tally} if config["is_elastic"] else {}
    state = relight.State(model=model, optimizer=optimizer, ballast=ballast, **own)
    print("restored", file=sys.stderr)
    whole = bool((pages == state.step).all())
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
        pages += 1
        tally.total += loss.item()
        if flip.exists():
            next(model.parameters()).data.view(torch.int64)[17, 3] ^= 1 << 40
            flip.unlink()
        note(step=step, indices=list(map(int, indices)))
        relight.report({"loss": loss}, step=step)


def _model(config, world_size):
    dropout = torch.nn.Dropout(0 if config["is_elastic"] else 0.2)
    layers = torch.nn.Linear(8, 32), dropout, torch.nn.Tanh(), torch.nn.Linear(32, 2)
    model = torch.nn.Sequential(*layers).double()
    if not config["is_sharded"]:
        return DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (world_size,)))


def score(checkpoint, config):
    _note(config["shared"], scoring=checkpoint.step, pid=os.getpid())
    time.sleep(SCORE_S)
    return {"weights": _crc(relight.State.read(checkpoint, "model").values())}


def _crc(tensors):
    return zlib.crc32(b"".join(each.detach().numpy().tobytes() for each in tensors))


def _note(shared, **fields):
    with Path(shared, "notes").open("a") as notes:
        notes.write(json.dumps(fields) + "\n")
