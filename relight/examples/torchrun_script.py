"""A script written for torchrun. It knows nothing of relight, and runs under it unchanged.

relight launch --nproc-per-node 2 --max-restarts 3 torchrun_script.py --snapshot digits.pt
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main(epochs: int, snapshot: Path) -> None:
    dist.init_process_group("gloo")
    pixels, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))
    sampler: DistributedSampler[int] = DistributedSampler(data)
    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    done = 0
    if snapshot.exists():
        saved = torch.load(snapshot)
        network.load_state_dict(saved["weights"])
        done = saved["epoch"]
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for epoch in range(done + 1, epochs + 1):
        sampler.set_epoch(epoch)
        for inputs, targets in DataLoader(data, batch_size=32, sampler=sampler):
            loss = nn.functional.cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            partial = snapshot.with_suffix(".partial")
            torch.save({"weights": network.state_dict(), "epoch": epoch}, partial)
            partial.replace(snapshot)
            print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--snapshot", type=Path, required=True, help="a path that every node sees")
    main(**vars(parser.parse_args()))
