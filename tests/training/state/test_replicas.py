"""Replicas that must be equal are compared at each save, and those that may differ are not."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import relight
from relight.schema.errors import RelightError
from relight.training.session import current
from tests.training.ranks import on_ranks, saved_steps


def train(twist):
    current().compares_replicas = twist != "turned off"
    torch.manual_seed(0)
    rank, network = (
        relight.context().rank,
        torch.nn.Sequential(*map(torch.nn.Linear, (4, 4), (4, 4))),
    )
    if twist == "a layer of its own":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(network, ["0.weight"])
    model, head = DistributedDataParallel(network), torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()])
    state = relight.State(model=model, optimizer=optimizer, head=head)
    try:
        for step in state.steps(6):
            with model.no_sync() if twist == "local SGD" and step > 2 else nullcontext():
                head(model(torch.full((2, 4), rank + 1.0))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 3 and rank == 1:
                moment = optimizer.state[network[1].bias]["exp_avg_sq"]
                if twist in ("weight", "turned off", "moment"):
                    (moment if twist == "moment" else network[1].weight).data.view(
                        torch.uint8
                    ).view(-1)[4] ^= 1
                optimizer.param_groups[0]["lr"] /= 2 if twist == "its own rate" else 1
        if rank == 0 and twist == "after the loop":
            network[0].bias.data.zero_()
        state.save()
    except RelightError as error:
        return type(error).__name__, str(error)
    return None, None


@pytest.mark.parametrize("twist", ["weight", "moment"])
def test_of_two_ranks_that_disagree_both_are_named_and_nothing_is_saved(tmp_path, twist):
    for kind, message in on_ranks(partial(train, twist), tmp_path, 2, every=2):
        assert kind == "ReplicasDiffer" and message.startswith("ranks 0, 1 disagree on ")
        assert {"weight": "model", "moment": "optimizer"}[twist] in message
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize(
    "twist",
    ["none", "a layer of its own", "local SGD", "its own rate", "after the loop", "turned off"],
)
def test_state_that_is_meant_to_differ_raises_no_alarm(tmp_path, twist):
    assert on_ranks(partial(train, twist), tmp_path, 2, every=2) == [(None, None)] * 2
    assert saved_steps(tmp_path) == [2, 4, 6]
