"""A dataset with no `id_column` resumes by its count of rows, with tables for Ray's batches."""

import itertools
import pickle
from types import SimpleNamespace

import pyarrow as pa
import pytest
import ray
from ray.data import DataIterator, FileShuffleConfig, RandomSeedConfig
from ray.data._internal.logical import operators

from relight.runtime.datasets import DatasetShard, ray_data_internals
from relight.runtime.datasets.trainer_datasets import TrainerDatasets
from relight.training.session import Context, install
from tests.training.ranks import FolderSession


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    def batches(self, *, batch_size, _collate_fn, _finalize_fn, **_):
        for at in range(0, len(self.ids), size := batch_size or 5):
            ids = self.ids[at : at + size]
            yield _finalize_fn(_collate_fn(pa.table({"id": ids, "text": [*map(str, ids)]}))).data

    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(DataIterator, "_iter_batches", batches)


class Attempt:
    def __init__(self, folder, ids=range(10), is_fixed=True, **context):
        self.session = FolderSession(folder, Context(**context))
        self.session.step = self.session.from_step or 0
        install(self.session)
        shard = DatasetShard(None, True, pickle.dumps(SimpleNamespace(ids=list(ids))), is_fixed)
        self.datasets = TrainerDatasets({"train": shard}, self.session, len, print)

    def batches(self, size=2, **options):
        batches = self.datasets.open("train").iter_batches(batch_size=size, **options)
        return (batch["id"].tolist() for batch in batches)

    def train(self, items, steps=None):
        """Take a step for each item, and save after the last of `steps`."""
        taken = []
        for item in itertools.islice(items, steps):
            taken.append(item)
            self.session.step += 1
        if steps:
            self.save()
        return taken

    def save(self, sharded=False):
        step = self.session.step
        self.session.save(self.datasets.with_records({}, step, sharded), step, {}, sharded)


def killed_after(steps, folder, **arguments):
    first = Attempt(folder, **arguments)
    first.train(first.batches(), steps)


def test_only_the_epoch_that_was_under_way_skips_rows_across_several_resumes(tmp_path, caplog):
    killed_after(2, tmp_path)
    unread = Attempt(tmp_path)
    unread.session.step += 1
    unread.save()
    second = Attempt(tmp_path)
    assert second.train(second.batches(), 1) == [[4, 5]]

    third = Attempt(tmp_path)
    assert third.train(third.batches()) == [[6, 7], [8, 9]]
    assert (len(third.train(third.batches())), caplog.text) == (5, "")


def test_single_rows_are_counted(tmp_path, caplog):
    first = Attempt(tmp_path)
    first.train(iter(first.datasets.open("train").iter_rows()), 7)
    rows = Attempt(tmp_path).datasets.open("train").iter_rows()
    assert ([row["id"] for row in rows], caplog.text) == ([7, 8, 9], "")


@pytest.mark.parametrize("repeats_set_up", [True, False])
def test_the_passes_of_the_set_up_get_all_rows(tmp_path, repeats_set_up):
    def set_up(attempt):
        assert (next(attempt.batches()), len(list(attempt.batches()))) == ([0, 1], 5)

    set_up(first := Attempt(tmp_path))
    first.train(first.batches(), 4)
    second = Attempt(tmp_path)
    if repeats_set_up:
        set_up(second)

    assert len(second.train(second.batches())) == (1 if repeats_set_up else 5)
    assert len(second.session.problems) == (not repeats_set_up)


def test_a_save_at_an_epochs_last_step_costs_the_next_epoch_no_row(tmp_path):
    killed_after(3, tmp_path)
    second = Attempt(tmp_path)
    assert list(zip(range(0), second.batches(), strict=False)) == []
    assert next(second.batches()) == [0, 1]


def test_rank_0_saves_for_ranks_that_have_other_rows(tmp_path):
    killed_after(4, tmp_path, world_size=2)
    other = Attempt(tmp_path, range(10, 20), rank=1, world_size=2)
    assert (list(other.batches()), other.session.problems) == ([[18, 19]], [])


@pytest.mark.parametrize(("ids", "size"), [(range(9, -1, -1), 2), (range(10), 3), (range(3), 2)])
def test_other_batches_than_before_are_a_problem(tmp_path, ids, size):
    killed_after(2, tmp_path)
    second = Attempt(tmp_path, ids)
    list(second.batches(size))
    [problem] = second.session.problems
    assert "other batches" in problem and "datasets.train.id_column" in problem


@pytest.mark.parametrize("cause", ["pipeline", "local shuffle", "framework", "resize"])
def test_an_epoch_that_cannot_be_repeated_starts_again_and_is_a_problem(tmp_path, caplog, cause):
    first = Attempt(tmp_path, is_fixed=cause != "pipeline", world_size=1 + (cause == "resize"))
    batches = first.batches(local_shuffle_buffer_size=4 if cause == "local shuffle" else None)
    reader = "lightning.pytorch.loops" if cause == "framework" else "train"
    exec("next(batches)", {"__name__": reader, "batches": batches})
    first.train(batches, 1)
    assert ("set datasets.train.id_column" in caplog.text) == (cause != "resize")
    assert first.session.problems == []

    second = Attempt(tmp_path)
    assert len(list(second.batches())) == 5
    assert ["at step 1 starts again" in each for each in second.session.problems] == [True]


def test_a_batch_that_is_taken_ahead_of_a_resumed_loop_is_a_problem(tmp_path):
    killed_after(2, tmp_path)
    second = Attempt(tmp_path)
    next(batches := second.batches())
    second.datasets.begin_steps()
    assert batches and "before the loop that trains" in second.session.problems[0]


@pytest.mark.parametrize(("seed", "reseeds"), [(None, False), (1, True), (1, False)])
def test_only_a_shuffle_with_one_seed_for_all_passes_has_a_fixed_order(seed, reseeds):
    source, files = operators.InputData([]), FileShuffleConfig(seed, reseeds)
    seeds = {"input_dependencies": [source], "seed_config": RandomSeedConfig(seed, reseeds)}
    reader = SimpleNamespace(_shuffle=files, get_name=str)
    for shuffle in (
        operators.RandomShuffle(**seeds),
        operators.RandomizeBlocks(**seeds),
        operators.Read(reader, reader, 1),
        operators.ListFiles([], None, None, [], shuffle_config_factory=lambda: files),
    ):
        options = SimpleNamespace(preserve_order=False)
        dataset = SimpleNamespace(
            _logical_plan=SimpleNamespace(dag=operators.Limit(1, input_dependencies=[shuffle])),
            context=SimpleNamespace(execution_options=options),
        )
        is_fixed = ray_data_internals.fix_order(dataset)
        assert is_fixed == options.preserve_order == (seed is not None and not reseeds)
