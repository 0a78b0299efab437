"""What is copied at a step boundary."""

import random

import torch

import relight
from relight.training.state.packing import pack, unpack
from relight.training.state.parts.factory import parts_of
from relight.training.state.position import Position
from relight.training.state.snapshots.saver import Saver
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
        saver = Saver(parts_of({"model": model}), 0, None)
        answers = iter([False, False, True])
        assert saver.hold(lambda: next(answers)) is None
        held, before = saver.hold(lambda: False), model.weight.detach().clone()
        model.weight.data.fill_(float("nan"))
        saver.save(1, Position(), None, False, True, False, held=held)
        return before

    before, _ = attempt(train, tmp_path)
    assert relight.State.read(tmp_path / "1", "model")["weight"].equal(before)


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
