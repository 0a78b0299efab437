"""The loop under torchrun, as most scripts have it: rank 0 calls `torch.save`."""

import itertools
import json
import sys
from pathlib import Path

import torch

from benchmarks.runners.loop import Loop


def train(config: dict) -> None:
    torch.distributed.init_process_group("gloo")
    loop, checkpoint = Loop(config), Path(config["storage"], "state.pt")
    checkpoint.parent.mkdir(exist_ok=True)
    done = loop.load(checkpoint) if checkpoint.exists() else 0
    for step in itertools.count(done + 1):
        loop.step(step)
        if loop.is_save_due(step) and loop.rank == 0:
            # The rename alone is proof against a kill, so this runner does not pay for an fsync.
            loop.save(step, partial := checkpoint.with_suffix(".partial"))
            partial.replace(checkpoint)


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
