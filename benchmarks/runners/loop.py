"""The training loop that every system runs. It notes each step in a file, for the harness."""

import os
import time
from collections.abc import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

STEP_S = 0.05


class Loop:
    """The process group must be ready. `config` is a `benchmarks.training.Workload`, as a dict."""

    def __init__(self, config: dict) -> None:
        if config["transformers"]:
            from transformers import AutoTokenizer, GPT2LMHeadModel, Trainer  # noqa: F401

        torch.manual_seed(0)
        self.rank = torch.distributed.get_rank()
        self.model = DistributedDataParallel(torch.nn.Linear(64, 64))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        # Weights that are saved and not trained, so that a large model's step takes no longer.
        self.ballast = torch.nn.ParameterList(
            torch.empty(2**21) for _ in range(config["ballast_mb"] // 8)
        )
        self._save_every = config["save_every"]
        self._notes = os.open(config["notes"], os.O_WRONLY | os.O_APPEND)

    def step(self, step: int, before_update: Callable[[], object] = lambda: None) -> float:
        time.sleep(STEP_S)  # stands for the accelerator's work
        loss = self.model(torch.randn(8, 64)).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        before_update()
        self.optimizer.step()
        size = torch.distributed.get_world_size()
        note = f"{self.rank} {size} {os.getpid()} {step} {time.monotonic()}\n"
        os.write(self._notes, note.encode())
        if step == 1:  # not earlier, so that the time to launch does not depend on the ballast
            for weight in self.ballast:
                weight.detach().fill_(1)
        return loss.item()

    def is_save_due(self, step: int) -> bool:
        return step % self._save_every == 0
