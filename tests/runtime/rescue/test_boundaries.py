"""What is copied at a step boundary."""

import random

import torch

import relight
from relight.training.state.packing import pack, unpack
from relight.training.state.parts.factory import parts_of
from relight.training.state.position import Position
from relight.training.state.snapshots.saver import Saver
from relight.training.state.snapshots.watch import Watch
from relight.training.state.step_tracker import Phase, StepTracker
from tests.training.ranks import attempt


def test_small_tensors_are_copied_and_large_ones_left_in_place():
    small, large = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T, torch.zeros(200, 200)
    data, left = pack({"small": small, "large": large, "none": torch.ones(0), "n": torch.tensor(3)})
    before = small.clone()
    small += 1

    copy = unpack(data, left)
    assert copy["small"].equal(before) and copy["large"] is large and len(data) < 1000
    assert (copy["none"].shape, copy["n"].item()) == ((0,), 3)


def test_any_size_of_tensor_can_be_copied():
    data, left = pack([large := torch.rand(200, 200)], small_bytes=1 << 20)
    assert not left and unpack(data, left)[0].equal(large)
    large.resize_(300, 300)  # reading it through NumPy would have fixed its size


def test_a_held_copy_is_saved_in_place_of_the_live_objects(tmp_path):
    def train():
        model = torch.nn.Linear(200, 200)
        tracker = StepTracker(parts := parts_of({"model": model}))
        saver = Saver(parts, 0, None, tracker, Watch(parts, tracker))
        held, before = saver.hold(), model.weight.detach().clone()
        model.register_state_dict_pre_hook(lambda *_: tracker.freeze())
        assert saver.hold() is None
        model.weight.data.fill_(float("nan"))
        saver.save(1, Position(), None, False, True, False, held=held)
        return before

    before, _ = attempt(train, tmp_path)
    assert relight.State.read(tmp_path / "1", "model")["weight"].equal(before)


def test_an_update_with_a_closure_begins_when_the_closure_returns(tmp_path):
    def train():
        optimizer, seen = torch.optim.SGD(torch.nn.Linear(2, 2).parameters()), []
        tracker = StepTracker(parts_of({"optimizer": optimizer}))
        for step in optimizer.step, lambda closure: optimizer.step(closure=closure):
            with tracker.at_boundary():
                pass
            assert step(lambda: seen.append(tracker.phase) or 7) == 7
            seen.append(tracker.phase)
        assert seen == [Phase.BEFORE_UPDATE, Phase.UPDATING] * 2

    attempt(train, tmp_path)


def test_with_a_seed_a_steps_draws_follow_from_the_seed_and_the_step_alone(tmp_path):
    def draws(seed, extra):
        found = []
        for _ in relight.State().steps(3, seed=seed):
            found.append((random.random(), torch.rand(1).item()))
            torch.rand(extra), [random.random() for _ in range(extra)]
        return [*found, torch.rand(1).item()]

    one, same, other = (
        attempt(lambda settings=settings: draws(*settings), tmp_path / str(settings))[0]
        for settings in ((1, 0), (1, 5), (2, 0))
    )
    assert one == same and len({*one, *other}) == 8
