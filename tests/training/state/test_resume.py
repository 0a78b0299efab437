"""State and Sampler on real gloo groups."""

import json
from functools import partial

import pytest
import torch

from tests.training import loops
from tests.training.ranks import attempt, on_ranks, saved_steps


def interrupted(function, folder, workers, stops):
    for stop in stops:
        assert on_ranks(function, folder, workers, stop_at=stop) == [None] * workers
    assert saved_steps(folder) == stops
    return on_ranks(function, folder, workers)


@pytest.fixture(scope="module")
def one_worker(tmp_path_factory):
    return attempt(partial(loops.smooth, None), tmp_path_factory.mktemp("one"))[0]


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_stops_mid_epoch_and_at_its_edges_change_no_bit(tmp_path, workers):
    unbroken = on_ranks(loops.noisy, tmp_path / "unbroken", workers)
    assert interrupted(loops.noisy, tmp_path / "broken", workers, [2, 4, 5]) == unbroken


@pytest.mark.parametrize(
    "options",
    [
        {"batch_norm": True, "batch": 11},
        {"batch_norm": True, "batch": 11, "broadcast_buffers": False},
        {"find_unused_parameters": True},
        {"gradient_as_bucket_view": True, "num_workers": 1},
    ],
    ids=str,
)
def test_ddp_options_and_prefetching_resume_exactly_on_every_rank(tmp_path, options):
    function = partial(loops.noisy, **options)
    unbroken = on_ranks(function, tmp_path / "unbroken", 3)
    assert interrupted(function, tmp_path / "broken", 3, [3]) == unbroken


def test_three_ranks_would_drift_if_buckets_were_not_settled(tmp_path):
    unbroken = on_ranks(loops.noisy_with_unsettled_buckets, tmp_path / "unbroken", 3)
    assert interrupted(loops.noisy_with_unsettled_buckets, tmp_path / "broken", 3, [2]) != unbroken


@pytest.mark.parametrize(
    "stages",
    [
        [("ddp", 4), ("ddp", 2), ("ddp", 3)],
        [("fsdp", 2), ("fsdp", 3), ("fsdp", 1)],
        [("ddp", 2), ("hsdp", 4), ("ddp", 1)],
    ],
    ids=str,
)
def test_a_resized_run_ends_within_rounding_of_one_worker(tmp_path, one_worker, stages):
    for (wrap, workers), stop in zip(stages, [3, 6, None], strict=True):
        weights, *_ = on_ranks(partial(loops.smooth, wrap), tmp_path, workers, stop_at=stop)
    assert saved_steps(tmp_path) == [3, 6, 10]
    assert weights == pytest.approx(one_worker, abs=1e-5)


def test_accumulated_gradients_are_those_of_the_whole_batch(tmp_path, one_worker):
    weights, _ = on_ranks(partial(loops.smooth, micro_batches=3), tmp_path, 2)
    assert weights == pytest.approx(one_worker, abs=1e-5)


def test_fsdp_resumes_exactly_and_each_rank_fetches_only_its_pieces(tmp_path):
    function = partial(loops.smooth, "fsdp")
    unbroken = on_ranks(function, tmp_path / "unbroken", 3)
    assert interrupted(function, tmp_path / "broken", 3, [3]) == unbroken

    for rank, fetched in enumerate(on_ranks(loops.fetched_by_fsdp, tmp_path / "broken", 3)):
        pieces = {name for name in fetched if name.startswith("shards/") and name.endswith(".pt")}
        assert pieces == {f"shards/model/{rank}.pt", f"shards/optimizer/{rank}.pt"}


def test_sharded_weights_load_with_torch_alone_as_released_programs_load_them(tmp_path):
    saved, _ = on_ranks(partial(loops.smooth, "fsdp"), tmp_path, 2)
    folder = tmp_path / "10"
    weights = torch.load(folder / "model.pt", map_location="cpu")
    for index in folder.glob("shards/model/*.json"):
        pieces = torch.load(index.with_suffix(".pt"), map_location="cpu")
        for key, box in json.loads(index.read_text()).items():
            if weights[key].is_meta:
                weights[key] = torch.empty_like(weights[key], device="cpu")
            spans = zip(box["offsets"], box["sizes"], strict=True)
            weights[key][tuple(slice(at, at + size) for at, size in spans)] = pieces[key]

    model = loops.network()
    model.load_state_dict(weights)
    assert torch.nn.utils.parameters_to_vector(model.parameters()).tolist() == saved


def test_one_diverged_rank_stops_every_rank_before_any_hands_over(tmp_path):
    for message, saves in on_ranks(loops.one_rank_diverges, tmp_path, 3, every=2):
        assert saves == [2, 4]
        for words in ("diverged", "model.0.bias", "at step 4", "relight resume the-run --set"):
            assert words in message


def test_after_growing_old_ranks_draw_on_and_new_ranks_draw_fresh_numbers(tmp_path):
    unbroken = on_ranks(loops.draws, tmp_path / "unbroken", 3)
    on_ranks(loops.draws, tmp_path / "grown", 1, stop_at=2)
    old, *new = on_ranks(loops.draws, tmp_path / "grown", 3)

    assert old == unbroken[0][6:]
    numbers = [number for rank in unbroken + new for number in rank]
    assert len(set(numbers)) == len(numbers)
