"""A network that reads handwritten digits, trained with DDP. `relight demo` runs this."""

import os
import signal
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import relight


def train(config: dict[str, Any]) -> None:
    context = relight.context()
    (images, labels), (test_images, test_labels) = load_data(context.device)
    steps = config.get("steps", 1000)

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    model = DistributedDataParallel(network.to(context.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.get("lr", 3e-3))
    sampler = relight.Sampler(len(images), global_batch_size=64, drop_last=True)
    state = relight.State(model=model, optimizer=optimizer)  # restores the newest checkpoint

    for step in state.steps(steps, seed=0):
        if config.get("kill") and (context.attempt, context.rank, step) == (1, 1, steps * 11 // 20):
            print(f"Sending SIGKILL to my own process at step {step}.", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

        batch = sampler.indices(step)
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        torch.autograd.backward(loss * sampler.weight(step))
        optimizer.step()
        relight.report({"loss": loss}, step=step)

        if step % 100 == 0 or step == steps:
            scores = {"accuracy": accuracy(network, test_images, test_labels)}
            relight.report(scores, step=step)
            state.save(scores)

    if context.rank == 0:
        print(f"Accuracy on held-out digits: {accuracy(network, test_images, test_labels):.1%}")


def load_data(device: torch.device) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return the images and labels of the training set, and those of the held-out fifth."""
    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits.target, device=device)
    held_out = torch.arange(len(labels), device=device) % 5 == 0
    return [(images[part], labels[part]) for part in (~held_out, held_out)]


def accuracy(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    network.eval()
    with torch.no_grad():
        correct = network(images).argmax(dim=1) == labels
    network.train()
    return float(correct.float().mean())
