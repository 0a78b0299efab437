"""The classes and functions that generated programs import, as they would a project's own."""

import random
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class Net(nn.Module):
    """With a `width` of 130, one weight is so large that a rescue leaves it in place."""

    def __init__(self, width=4):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, width), nn.Linear(width, width, bias=False))
        self.norm, self.dropout = nn.BatchNorm1d(width), nn.Dropout(0.2)
        self.head = nn.Linear(width, 1)
        self.register_buffer("center", torch.zeros(3), persistent=False)
        self.temperature = 1.0

    def forward(self, x):
        hidden = self.dropout(self.norm(self.body(x - self.center)))
        return self.head(hidden.tanh()) / self.temperature


class Rows(Dataset):
    """Three batches of four rows for each rank. `noise` names the generator that augments them."""

    def __init__(self, ranks=1, noise=None):
        self.rows, self.noise = table(12 * ranks), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        draw = {"torch": lambda: torch.rand(3), "numpy": np.random.rand, "python": random.random}
        return self.rows[index] + draw.get(self.noise, float)()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = get_worker_info()
        for batch in range(worker.id, 3, worker.num_workers) if worker else range(3):
            yield from (self.rows[4 * batch + index] for index in range(4))


class Reader:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

    def read(self):
        self.position += 1
        return torch.arange(12.0).mul(self.position).sin()


class Meter:
    def __init__(self):
        self.reset()

    def reset(self):
        self.sum, self.count = 0, 0

    def update(self, value):
        self.sum += value
        self.count += 1


class Stopper:
    def __init__(self, patience):
        self.patience, self.best, self.waited = patience, None, 0

    def should_stop(self, score):
        is_better = self.best is None or score < self.best
        self.best, self.waited = (score, 0) if is_better else (self.best, self.waited + 1)
        return self.waited >= self.patience


class ReplayBuffer:
    def __init__(self, size):
        self.rows, self.used = np.zeros((size, 3), dtype=np.float32), 0

    def mix(self, batch):
        self.rows[self.used % len(self.rows)] = batch[0].numpy()
        self.used += 1
        return batch + torch.tensor(self.rows[np.random.randint(min(self.used, len(self.rows)))])


@dataclass
class Progress:
    samples: int = 0
    losses: list[float] = field(default_factory=list)


def table(rows):
    return torch.arange(rows * 3.0).mul(1.7).sin().view(rows, 3)


def shuffled_batches(rows):
    for indices in torch.randperm(len(rows))[:12].split(4):
        yield torch.stack([rows[index] for index in indices])


def endless(loader):
    while True:
        yield from loader


def average(value):
    """The mean over the ranks, so that they all decide alike."""
    if not dist.is_initialized():
        return float(value)
    dist.all_reduce(total := torch.tensor(float(value), dtype=torch.float64))
    return total.item() / dist.get_world_size()


@torch.no_grad()
def evaluate(net, batches):
    modes = {module: module.training for module in net.modules()}
    net.eval()
    loss = sum(net(batch).sub(1).square().mean() for batch in batches)
    for module, mode in modes.items():
        module.training = mode
    return average(loss)


def write(name, value):
    Path(name).write_text(describe(value))


def describe(value):
    """A text that differs if any bit or type in the value does."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor | np.ndarray):
        array = value.detach().numpy() if torch.is_tensor(value) else value
        shown = array.tolist() if array.size < 4 else xxhash.xxh3_64_hexdigest(array.tobytes())
        return f"{kind}({array.dtype}, {array.shape}, {shown})"
    if isinstance(value, nn.Module):
        return describe(dict([*value.named_parameters(), *value.named_buffers()]))
    if isinstance(value, dict):
        return f"{kind}({', '.join(f'{key!r}: {describe(each)}' for key, each in value.items())})"
    if isinstance(value, list | tuple | deque):
        return f"{kind}({', '.join(map(describe, value))}){getattr(value, 'maxlen', '')}"
    if isinstance(value, set):
        return f"{kind}({sorted(value)})"
    return f"{kind}({describe(vars(value))})" if hasattr(value, "__dict__") else repr(value)
