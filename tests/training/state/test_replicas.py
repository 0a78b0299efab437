"""Replicas that must be equal are compared at each save, and those that may differ are not."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import relight
from relight.errors import RelightError
from relight.training.session import current
from tests.training.ranks import attempt, on_ranks, saved_steps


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


def set_apart(kind, flips=False, differed_at=()):
    """A healthy program whose ranks differ from step 3 on. It may have a bit flipped as well."""
    current().compares_replicas, current().replicas_differed_at = True, differed_at
    torch.manual_seed(0)
    rank = relight.context().rank
    table = torch.nn.Embedding(8, 16, max_norm=1 if kind == "max_norm" else None)
    network = torch.nn.Sequential(table, *map(torch.nn.Linear, (16, 16), (16, 16)))
    table.weight.data /= 100
    frozen, last = network[1].requires_grad_(False), network[2]
    model, optimizer = DistributedDataParallel(network), torch.optim.Adam(network.parameters(), 0.1)
    try:
        for step in relight.State(model=model, optimizer=optimizer).steps(8):
            frozen.requires_grad_(kind == "unfrozen" and step >= 3)
            model(torch.tensor([rank])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 3 and rank == 0 and kind in ("merged", "trained"):
                change = torch.randn(16, 16)
                (frozen if kind == "merged" else last).weight.data.add_(change).sub_(change)
            if step == 7 and rank == 1 and flips:
                (frozen if flips == "frozen" else last).weight.data.view(torch.int32)[0, 0] ^= (
                    1 << 9
                )
    except RelightError as error:
        return type(error).__name__
    return torch.cat([each.flatten() for each in model.parameters()]).tolist()


def on_each(cases, folder):
    """The outcome of each case's attempts, with one start of the ranks for all."""
    context, results = relight.context(), []
    for name, arguments, options in cases:
        torch.distributed.barrier()  # every rank's files of the last attempt are written
        work = partial(set_apart, *arguments)
        results.append(attempt(work, folder / name, context=context, **options)[0])
    return results


def outcomes(folder, *cases):
    return list(zip(*on_ranks(partial(on_each, cases, folder), folder, 2), strict=True))


def test_ranks_that_the_program_sets_apart_train_on_and_each_resumes_with_its_own(tmp_path):
    cases = [
        case
        for arguments in [("max_norm",), ("merged",), ("unfrozen",), ("trained", False, [4])]
        for case in [
            (arguments[0] + " unbroken", arguments, {"every": 2}),
            (arguments[0], arguments, {"every": 2, "stop_at": 6}),
            (arguments[0], arguments, {"every": 2}),
        ]
    ]
    results = outcomes(tmp_path, *cases)
    for unbroken, resumed in zip(results[::3], results[2::3], strict=True):
        assert unbroken[0] != unbroken[1] and resumed == unbroken


def test_a_difference_that_is_not_known_to_be_the_programs_is_still_refused(tmp_path):
    refused = [
        ("max_norm", True),
        ("merged", True),
        ("none", "frozen"),
        ("trained",),
        ("trained", False, [2]),  # the earlier difference did not come back
        ("none", True, [8]),  # a second flipped bit
    ]
    cases = [(str(i), each, {"every": 2}) for i, each in enumerate(refused)]
    *errors, third = outcomes(tmp_path, *cases, ("third", ("none", True, [8, 8]), {"every": 2}))
    assert errors == [("ReplicasDiffer",) * 2] * len(refused)
    assert isinstance(third[0], list)


def with_a_last_pass_under_no_grad():
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.BatchNorm1d(2))
    for step in relight.State(model=model).steps(4):
        rows = torch.arange(8.0).view(4, 2) * (step + relight.context().rank)
        model(rows).sum().backward()
        with torch.no_grad():
            model(rows)
    return model.module.running_mean.tolist()


def test_ddp_skips_its_broadcast_of_buffers_after_a_resume_if_it_would_have(tmp_path):
    unbroken = on_ranks(with_a_last_pass_under_no_grad, tmp_path / "unbroken", 2)
    on_ranks(with_a_last_pass_under_no_grad, tmp_path, 2, stop_at=2)
    assert on_ranks(with_a_last_pass_under_no_grad, tmp_path, 2) == unbroken
