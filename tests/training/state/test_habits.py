"""Things that ordinary loops do, and that keeping their variables must not break."""

import collections
import datetime
import random
import types
import typing
import weakref
from concurrent.futures import Future

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import relight
from tests.training.ranks import attempt, note, notes, on_ranks


class Output(typing.NamedTuple):
    loss: torch.Tensor
    rows: torch.Tensor


class Meter:
    count = 0


def set_up(model=None, **given):
    torch.manual_seed(0)
    random.seed(0)
    model = model or nn.Sequential(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def take_step(scale=1.0):
        optimizer.zero_grad()
        (loss := (model(torch.randn(3, 4)) * scale).square().mean()).backward()
        optimizer.step()
        note("loss", loss.item())
        return loss

    state = relight.State(model=model, optimizer=optimizer, **given)
    return state, model, optimizer, take_step


def values_that_cannot_be_pickled():
    state, _, _, take_step = set_up()
    with torch.inference_mode():
        features = torch.ones(2)
    counts, pending = collections.defaultdict(lambda: 0), []
    for _ in state.steps(6):
        take_step(features.sum().item() + len(counts))
        pending.append(Future())


def temporaries_of_odd_kinds():
    class Batch:
        def __init__(self, rows):
            self.rows = rows

    state, _, _, take_step = set_up()
    for _ in state.epochs(2):
        links = torch.eye(3).to_sparse()
        for _ in state.batches(range(3)):
            batch = Batch(links)
            output = Output(take_step(), batch.rows)
    return output.loss.item()


def a_group_of_the_optimizer_in_a_variable():
    state, _, optimizer, take_step = set_up()
    early = optimizer.param_groups[0]
    for _ in state.epochs(2):
        early["lr"], late = 0.1, optimizer.param_groups[0]
        for _ in state.batches(range(3)):
            early["lr"] *= 0.5
            late["lr"] *= 0.9
            take_step()


def rows_that_are_shuffled_in_place():
    state, _, _, take_step = set_up()
    rows = [{"scale": index / 300} for index in range(300)]
    order = rows[:5] * 3 + rows
    for _ in state.steps(6):
        random.shuffle(order)
        take_step(order[0]["scale"])
    return rows


def a_view_of_the_data_in_a_loop_that_is_skipped():
    state, _, _, take_step = set_up()
    data = torch.arange(8.0).view(4, 2)
    row = data[0]
    for step in state.steps(3) if state.step <= 3 else ():
        row = data[step]
    for _ in state.steps(6):
        take_step(row.sum())
    return data.tolist()


def aliases_and_views():
    history = {"train": []}
    state, model, _, take_step = set_up(history=history)
    train, mean, layer = history["train"], torch.zeros(4), model
    wide = mean.expand(3, 4)
    for step in state.steps(6):
        mean += 1
        train.append(step)
        for layer in model:  # noqa: B007
            take_step(wide.mean())
    return history, layer is model[0]


def a_flag_that_guards_a_hook():
    state, model, _, take_step = set_up()
    is_damped = False
    for step in state.steps(6):
        if step >= 2 and not is_damped:
            model[0].weight.register_hook(lambda gradient: gradient / 10)
            is_damped = True
        take_step()


def counts_in_a_class_and_under_numbers():
    state, _, _, take_step = set_up()
    calls, meters = type("Calls", (), {"count": 0}), {1: Meter(), 5: Meter()}
    last = datetime.datetime.now()
    for _ in state.steps(6):
        calls.count, meters[5].count = calls.count + 1, meters[5].count + 2
        last = max(last, datetime.datetime.now())
        take_step(calls.count / meters[5].count + calls.count)


def compiled_and_empty_modules():
    state, _, _, take_step = set_up()
    teacher, empty = torch.compile(nn.Linear(1, 1), backend="eager"), nn.ModuleList()
    for _ in state.steps(6):
        teacher.weight.data += 1
        take_step(teacher.weight.item() + len(empty))


def a_lazy_module():
    state, _, _, take_step = set_up()
    probe = nn.LazyLinear(2)
    for _ in state.steps(6):
        take_step(probe(torch.ones(3)).sum().item())


def validation_with_persistent_workers():
    state, _, _, take_step = set_up()
    validation = DataLoader([1.0], num_workers=1, persistent_workers=True)
    for _ in state.epochs(3):
        for _ in state.batches(range(2)):
            take_step()
        list(validation)


class Trainer:
    """Its state dict repeats what `State` is given, and leaves its own count out."""

    def __init__(self):
        self.state, self.model, self.optimizer, self.take_step = set_up()
        self.count = 0

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        raise AssertionError("State has restored these objects already")


def a_trainer_with_a_state_dict():
    trainer = Trainer()
    for _ in trainer.state.steps(6):
        trainer.count += 1
        trainer.take_step(trainer.count)


@pytest.mark.parametrize(
    "train",
    [
        values_that_cannot_be_pickled,
        temporaries_of_odd_kinds,
        a_group_of_the_optimizer_in_a_variable,
        rows_that_are_shuffled_in_place,
        a_view_of_the_data_in_a_loop_that_is_skipped,
        aliases_and_views,
        a_flag_that_guards_a_hook,
        counts_in_a_class_and_under_numbers,
        compiled_and_empty_modules,
        a_lazy_module,
        a_trainer_with_a_state_dict,
        validation_with_persistent_workers,
    ],
)
def test_the_resumed_run_equals_the_unbroken_one(tmp_path, train):
    unbroken, whole = attempt(train, tmp_path / "unbroken")
    first = [attempt(train, tmp_path / "broken", stop_at=stop)[1] for stop in (2, 4)]
    result, last = attempt(train, tmp_path / "broken")

    assert [loss for each in (*first, last) for loss in notes(each, "loss")] == notes(whole, "loss")
    assert (result, last.problems) == (unbroken, [])


def an_average_of_sharded_weights():
    torch.manual_seed(0)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    state, model, _, take_step = set_up(dist.fsdp.fully_shard(nn.Linear(4, 2), mesh=mesh))
    average = [weight.detach().clone() for weight in model.parameters()]
    for _ in state.steps(6):
        take_step()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
        for ours, weight in zip(average, model.parameters(), strict=True):
            ours.lerp_(weight.detach(), 0.5)
    return average[0].full_tensor().tolist(), norm.full_tensor().item()


def test_so_it_does_with_sharded_tensors_in_variables(tmp_path):
    train = an_average_of_sharded_weights
    assert on_ranks(train, tmp_path / "broken", 2, stop_at=3) == [None, None]
    assert on_ranks(train, tmp_path / "broken", 2) == on_ranks(train, tmp_path / "unbroken", 2)


def test_neither_a_secret_nor_the_data_behind_a_view_is_stored(tmp_path):
    def train():
        state, _, _, take_step = set_up()
        environment = {f"NAME_{index}": "text" for index in range(20)} | {"API_KEY": "hunter2"}
        client, data = types.SimpleNamespace(api_key=None), torch.zeros(1 << 20)
        for step in state.steps(2):
            environment["STEP"], client.api_key = str(step), "hunter2"
            output = Output(take_step(), data[step : step + 2])
        return output

    attempt(train, tmp_path)
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"STEP" in stored and b"hunter2" not in stored and len(stored) < 200_000


def test_a_batch_in_a_dict_is_freed_when_the_next_one_is_bound(tmp_path):
    def train():
        alive = weakref.WeakSet()
        for step in relight.State().steps(3):
            batch = {"id": step, "rows": torch.ones(9)}
            alive.add(batch["rows"])
            note("alive", len(alive))

    assert notes(attempt(train, tmp_path)[1], "alive") == [1, 1, 1]
