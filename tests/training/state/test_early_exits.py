"""However a loop is left, its last step is saved under the right number."""

import contextlib
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import relight
from relight.errors import ControllerError
from tests.training.ranks import attempt, on_ranks, saved_steps


def advance(state, take):
    while state.step < 5:
        take()
        state.advance()


def break_before_advance(state, take):
    while True:
        take()
        if state.step == 4:
            break
        state.advance()


def break_at_the_end(state, take):
    for step in state.steps(100):
        take()
        if step == 5:
            break


def break_at_the_start(state, take):
    for step in state.steps(100):
        if step == 6:
            break
        take()


def short_zip(state, take):
    for _ in zip(state.steps(100), range(state.step, 5), strict=False):
        take()


def data_first_zip(state, take):
    for _ in zip(range(5), state.steps(100), strict=False):
        take()


def held_iterator(state, take):
    state.held = state.steps(100)
    for step in state.held:
        take()
        if step == 5:
            break


def data_runs_out(state, take):
    batches = iter(range(5))
    with contextlib.suppress(StopIteration):
        for _ in state.steps(100):
            next(batches)
            take()


LOOPS = [
    advance,
    break_before_advance,
    break_at_the_end,
    break_at_the_start,
    short_zip,
    data_first_zip,
    held_iterator,
    data_runs_out,
]


def train(loop, metrics=None):
    """The weight counts the updates."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    state = relight.State(model=model, optimizer=optimizer)

    def take():
        optimizer.zero_grad()
        (-model.weight.sum()).backward()
        optimizer.step()

    loop(state, take)
    if metrics:
        state.save(metrics)


@pytest.mark.parametrize("metrics", [{}, {"accuracy": 1}])
@pytest.mark.parametrize("loop", LOOPS)
def test_the_last_step_that_trained_is_saved_once(tmp_path, loop, metrics):
    _, session = attempt(partial(train, loop, metrics), tmp_path, every=3)

    assert session.saves == [(3, {}), (5, metrics)]
    assert relight.State.read(tmp_path / "5", "model")["weight"].item() == 5


@pytest.mark.parametrize("loop", [advance, break_at_the_start, short_zip])
def test_a_last_step_that_is_saved_already_is_not_saved_again(tmp_path, loop):
    assert attempt(partial(train, loop), tmp_path, every=5)[1].saves == [(5, {})]
    assert attempt(partial(train, loop), tmp_path)[1].saves == []


def test_a_finished_run_that_is_resumed_trains_on_past_its_break(tmp_path):
    def until_time_is_up(state, take):
        for step in state.steps(100):
            take()
            if step % 5 == 0:
                break

    for _ in range(2):
        attempt(partial(train, until_time_is_up, {"score": 1}), tmp_path)
    assert saved_steps(tmp_path) == [5, 10]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("breaks_early", "steps"), [(False, 3), (True, 2)])
def test_a_step_that_only_accumulates_counts(tmp_path, breaks_early, steps, set_to_none):
    def train():
        optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters())
        for step in (state := relight.State(model=model, optimizer=optimizer)).steps(9):
            if step % 2:
                optimizer.zero_grad(set_to_none)
            if breaks_early and step == 3:
                break
            model(torch.ones(1)).backward()
            if step == 3:
                break
        return state.step

    assert attempt(train, tmp_path)[0] == steps


def test_a_save_in_a_finally_does_not_count_a_step_that_raised(tmp_path):
    def fails_after_its_update(state, take):
        try:
            for _ in state.steps(100):
                take()
                raise ZeroDivisionError
        finally:
            state.save()

    with pytest.raises(ZeroDivisionError):
        attempt(partial(train, fails_after_its_update), tmp_path)
    assert saved_steps(tmp_path) == []


def test_a_second_state_is_refused_once_the_first_is_saved(tmp_path):
    with pytest.raises(ControllerError, match="second State would resume from the first"):
        attempt(lambda: (train(advance), relight.State()), tmp_path)
    assert saved_steps(tmp_path) == [5]


def sharded():
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    torch.distributed.fsdp.fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())

    def take():
        optimizer.zero_grad()
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()

    short_zip(relight.State(model=model, optimizer=optimizer), take)
    return model.weight.full_tensor().tolist()


def test_every_rank_saves_its_shards_of_the_last_step(tmp_path):
    weights, _ = on_ranks(sharded, tmp_path, 2)
    assert relight.State.read(tmp_path / "5", "model")["weight"].tolist() == weights
