"""The training loop that every system runs. It notes each step in a file, for the harness."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.runners.problems import Real, Toy, load_data


class Loop:
    """`config` is a `benchmarks.training.Workload`, as a dict.

    The process group must be ready, unless `replica` is given: then the model is not wrapped in
    DDP, and the caller averages the gradients.
    """

    def __init__(
        self, config: dict, replica: int | None = None, load: Callable = load_data
    ) -> None:
        if config["transformers"]:
            from transformers import AutoTokenizer, GPT2LMHeadModel, Trainer  # noqa: F401

        torch.manual_seed(0)
        ddp = replica is None
        self.rank = torch.distributed.get_rank() if ddp else replica
        self._world_size = torch.distributed.get_world_size() if ddp else config["workers"]
        size = dict(config["size"] or {})
        is_sharded, replicas = size.pop("is_sharded", False), size.pop("replicas", 1)
        self._problem = Real(load, self.rank, **size) if size else Toy()
        self.model = network = self._problem.network
        if is_sharded:
            _shard(network, self._world_size, replicas)
        elif ddp:
            self.model = DistributedDataParallel(network)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        # Weights that are saved and not trained, so that a large model's step takes no longer.
        self.ballast = torch.nn.ParameterList(
            torch.empty(2**21) for _ in range(config["ballast_mb"] // 8)
        )
        self._parts = {"model": network, "optimizer": self.optimizer, "ballast": self.ballast}
        self._save_every = config["save_every"]
        self._notes = os.open(config["notes"], os.O_WRONLY | os.O_APPEND)

    def step(self, step: int, before_update: Callable[[], object] = lambda: None) -> float:
        loss = self.backward(step)
        before_update()
        self.update(step)
        return loss.item()

    def backward(self, step: int) -> torch.Tensor:
        loss = self._problem.loss(self.model, step)
        self.optimizer.zero_grad()
        loss.backward()
        return loss

    def update(self, step: int) -> None:
        self.optimizer.step()
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        note = f"{self.rank} {self._world_size} {os.getpid()} {step} {time.monotonic()}\n"
        os.write(self._notes, note.encode())
        if step == 1:  # not earlier, so that the time to launch does not depend on the ballast
            for weight in self.ballast:
                weight.detach().fill_(1)

    def is_save_due(self, step: int) -> bool:
        return step % self._save_every == 0

    def state_dict(self) -> dict:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(state[name])

    def save(self, step: int, path: Path | str) -> None:
        torch.save({"step": step, **self.state_dict()}, path)

    def load(self, path: Path | str) -> int:
        """Restore what `save` wrote, and return its step."""
        self.load_state_dict(saved := torch.load(path))
        return saved["step"]


def _shard(network: torch.nn.Sequential, world_size: int, replicas: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (world_size,))
    if replicas > 1:
        shape = replicas, world_size // replicas
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    for module in (*network[::2], network):
        fully_shard(module, mesh=mesh)
