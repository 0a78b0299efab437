"""A rescue holds each rank's bytes of the boundary, or is refused."""

import io

import numpy as np
import pytest
import torch
from torch import nn

import relight
from relight.training import torch_internals
from relight.training.session import NotRescued, Recovery, current
from relight.training.state import formats
from relight.training.state.fingerprints import fingerprint, sums_of
from relight.training.state.parts.factory import parts_of
from relight.training.state.position import Position
from relight.training.state.snapshots import watch
from relight.training.state.snapshots.rescue import Rescue
from relight.training.state.snapshots.saver import Request, Saver
from tests.training.ranks import attempt, on_ranks


class Loop:
    """Steps a model, and rescues it by hand from the records that a worker would hold."""

    def __init__(self, model, **others):
        session, self.model, self.step, self.expected = current(), model, 0, []
        session.record_step = lambda _, record: setattr(self, "record", record)
        session.expect_recovery = self.expected.append
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self.parts = parts_of({"model": model, "optimizer": self.optimizer, **others})
        self.rescue, self.saver = Rescue(self.parts, None), Saver(self.parts, 0, None)
        self.saver.on_compared = self.rescue.note_comparison

    def run(self, steps, after_update=lambda: None):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(torch.randn(2, 200))[0].sum().backward()
            self.optimizer.step()
            after_update()
            self.step += 1
            for part in self.parts:
                part.end_step()
            self.mark(boundary=1, seed=0)

    def mark(self, boundary, seed=None):
        self.rescue.mark(self.step, Position(), Request({"boundary": boundary}, False), seed)

    def save(self):
        self.saver.save(self.step, Position(), None, False, True, False)

    def rescued(self, records=None):
        """The refusal, or else the number of the boundary that was rescued."""
        try:
            files, metrics = self.rescue.files(records or current().gather(self.record))
            current().save(files, 100 + current().context.rank, {}, True)
        except NotRescued as refusal:
            return str(refusal)
        return metrics["boundary"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight, _: weight.data[150, 7].add_(1),
        lambda weight, _: weight.detach().numpy().__setitem__((150, 7), 1),
        lambda weight, _: setattr(weight, "data", weight.data.t()),
        lambda _, state: state["exp_avg"].data[150, 7].add_(1),
    ],
    ids=[".data", "a new NumPy view", "another view", "a moment"],
)
def test_a_late_edit_of_one_element_before_the_update_is_seen(edit, tmp_path):
    def train():
        (loop := Loop(model := nn.Linear(200, 200))).run(4)
        assert loop.rescued() == 1
        edit(model.weight, loop.optimizer.state[model.weight])
        assert "changes before the optimizer's step" in loop.rescued()

    attempt(train, tmp_path)


@pytest.mark.parametrize("memory", ["viewed", "shared", "from_numpy", "buffer"])
def test_a_tensor_that_cannot_be_flagged_is_hashed(memory, tmp_path):
    def train():
        model = nn.Linear(200, 200)
        model.register_buffer("bank", torch.zeros(200, 200))
        if memory == "shared":
            model.share_memory()
        if memory == "from_numpy":
            model.weight.data = torch.from_numpy(np.ones((200, 200), "f"))
        view = (model.bank if memory == "buffer" else model.weight).detach().numpy()
        (loop := Loop(model)).run(4)
        assert loop.rescued() == 1
        view[150, 7] += 1
        assert loop.rescued() == "model changes before the optimizer's step"

    attempt(train, tmp_path)


def test_a_kernel_that_asks_for_write_access_only_to_read_costs_no_rescue(tmp_path):
    def train():
        (loop := Loop(model := nn.Linear(200, 200))).run(1)
        model.register_forward_hook(lambda *_: model.weight.data_ptr() and None)
        loop.run(3)
        model(torch.randn(2, 200))
        assert not torch_internals.is_unwritten(model.weight)
        assert loop.rescued() == 1

    attempt(train, tmp_path)


def test_an_earlier_state_of_the_same_optimizer_hides_no_update(tmp_path):
    def train():
        (loop := Loop(nn.Linear(200, 200))).run(2)
        loop.rescue = Rescue(loop.parts, None)
        loop.run(2)
        assert not loop.rescue._watches[loop.parts[0]].hashed

    attempt(train, tmp_path)


@pytest.mark.parametrize("size", [100, 3 << 20])
def test_restored_tensors_can_be_flagged_so_that_no_step_hashes_them(size):
    watch.writer("moment.pt", torch.ones(size))(stream := io.BytesIO())
    assert torch_internals.flag_writes(formats.loads("moment.pt", stream.getbuffer()))


def test_weights_that_share_a_storage_are_each_seen_to_change():
    flat, watched = torch.zeros(2, 100), watch.Watch()
    summaries = set()
    for _ in range(3):
        flat[1, 50] += 1
        watched.mark(list(flat), [], ())
        watched.set_flags()
        summaries.add(watched.summary())
    assert len(summaries) == 3


def differing_ranks():
    """Rank 1 sets itself apart in several ways, each of which begins after a save."""
    rank, outcomes, hashed = current().context.rank, {}, []
    digest, watch.digest = watch.digest, lambda tensor: hashed.append(tensor) or digest(tensor)
    for case in ("equal", "buffer", "weight", "ignored"):
        torch.manual_seed(0)
        model, bank = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200)), nn.Module()
        bank.register_buffer("rows", torch.zeros(200, 200))
        if case == "ignored":
            model._ddp_params_and_buffers_to_ignore = ["0.weight"]
        loop = Loop(nn.parallel.DistributedDataParallel(model), bank=bank)
        loop.run(3)
        loop.save()
        hashed.clear()
        if case == "ignored":
            (own := torch.zeros(200, 200))[150, 7] = rank
            model[0].weight.register_hook(own.add)
        edited = {"buffer": bank.rows, "weight": model[0].weight.data}.get(
            case, torch.zeros(200, 8)
        )
        loop.run(1, lambda edited=edited: edited[150, 7].add_(rank))
        loop.run(2)
        if case == "equal":
            assert {id(each) for each in hashed} == {id(bank.rows)}
        without_record = [loop.record if each == rank else None for each in range(2)]
        found = loop.rescued(), loop.rescued(without_record)
        outcomes[case] = list(found)
        loop.save()
        torch.distributed.barrier()
        saved = relight.State.read(current().folder / "6", "model", rank=rank)
        assert fingerprint(dict(saved)) == fingerprint(dict(model.state_dict()))
        torch.distributed.barrier()
    return outcomes


def two_boundaries():
    loop = Loop(nn.parallel.DistributedDataParallel(model := nn.Linear(200, 200)))
    loop.run(3)
    loop.save()
    earlier = current().gather(loop.record)
    loop.mark(boundary=2)
    later, rank = current().gather(loop.record), current().context.rank
    assert Recovery.MEMORY not in loop.expected
    assert loop.rescued(later) == 2
    for theirs in (earlier[1 - rank], None):
        mixed = [loop.record if each == rank else theirs for each in range(2)]
        assert loop.rescued(mixed) == 1
    model.weight.data[150, 7] += 1
    loop.mark(boundary=2)
    assert loop.rescued() == 2
    mixed = [loop.record if each == rank else earlier[each] for each in range(2)]
    assert "have changed since the last boundary" in loop.rescued(mixed)


def both_on_two_ranks():
    two_boundaries()
    return differing_ranks()


def test_a_rescue_takes_from_a_survivor_only_what_all_ranks_had_at_one_boundary(tmp_path):
    _, outcomes = on_ranks(both_on_two_ranks, tmp_path, 2)

    own = "{} is each rank's own, and too large to record".format
    unknown = "rank 0 left no record of the step, and its {} may differ from the others'".format
    assert outcomes["equal"] == [1, 1]
    assert outcomes["buffer"] == [own("bank"), unknown("bank")]
    assert outcomes["weight"][0] == own("model")
    assert outcomes["ignored"] == [own("model"), unknown("model")]


def test_a_flag_outlasts_reads_and_saves_and_changes_nothing_for_the_program():
    model = torch.compile(nn.Linear(200, 200), backend="aot_eager")
    weight, address = model.weight, model.weight.const_data_ptr()
    assert torch_internals.flag_writes(weight)
    model(torch.randn(2, 200)).sum().backward()
    fingerprint(weight)
    watch.writer("tied.pt", [weight, weight.detach()[1]])(stream := io.BytesIO())
    assert torch_internals.is_unwritten(weight)

    whole, row = torch.load(io.BytesIO(stream.getvalue()))
    assert type(whole) is nn.Parameter and whole.equal(weight)
    assert row.data_ptr() == whole[1].data_ptr()
    weight.data.add_(1)
    assert not torch_internals.is_unwritten(weight) and weight.data_ptr() == address
    torch_internals.flag_writes(weight)
    weight.untyped_storage().resize_(1 << 20)
    weight.data.add_(1)


def test_the_sums_for_a_gpu_are_the_same_on_the_host_and_show_rows_that_trade_places():
    def sums(values):
        data = values.reshape(-1).view(torch.uint8)
        found = [each.tolist() for each in sums_of(data, torch.int32)]
        assert found == [each.tolist() for each in sums_of(data.numpy(), np.int32)]
        return str(found)

    values = torch.randn(2, 8186)
    assert len(set(map(sums, [values, values.flip(0), -values, values[:, :9]]))) == 4


def test_a_fingerprint_reads_every_element_and_no_order_of_a_set():
    (array := np.zeros((300, 300)))[150, 7] = 1
    assert fingerprint([array]) == fingerprint([array.T.copy().T]) != fingerprint([array * 0])
    assert list({0, 8}) != list({8, 0}) and fingerprint([{0, 8}]) == fingerprint([{8, 0}])
