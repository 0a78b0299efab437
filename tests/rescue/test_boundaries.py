"""What is copied at a step boundary, and how a change to the rest is noticed."""

import random

import pytest
import torch

import relight
from relight.training.state.fingerprints import checksum
from relight.training.state.snapshots.boundaries import Guard, pack, unpack
from tests.training.ranks import attempt


def test_small_tensors_are_copied_and_large_ones_left_in_place():
    small, large = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T, torch.zeros(200, 200)
    data, left = pack({"small": small, "large": large, "none": torch.ones(0), "n": torch.tensor(3)})
    before = small.clone()
    small += 1

    copy = unpack(data, left)
    assert copy["small"].equal(before) and copy["large"] is large and len(data) < 1000
    assert (copy["none"].shape, copy["n"].item()) == ((0,), 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data.mul_(0.5),
        lambda weight: weight.detach()[-1].zero_(),
        lambda weight: setattr(weight, "data", weight.data.clone()),
    ],
    ids=["all of it, through .data", "a row, in place", "a new tensor"],
)
def test_the_cheap_signs_show_a_change(change):
    (guard := Guard()).mark([weight := torch.nn.Parameter(torch.ones(200, 200))])
    assert not guard.has_changed()
    change(weight)
    assert guard.has_changed()


def test_the_checksum_shows_an_edit_of_one_element_through_data():
    (guard := Guard()).mark([weight := torch.nn.Parameter(torch.ones(200, 200))])
    before = checksum(guard.tensors)
    weight.data[150, 7] = 0.5
    assert checksum(guard.tensors) != before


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
