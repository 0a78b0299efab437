"""What a trainer says when a dataset cannot go on where it stopped."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pyarrow as pa
import pytest
import ray
from ray.data._internal.block_batching.interfaces import FinalizedData

from relight.runtime.datasets import DatasetError, DatasetShard, record
from relight.runtime.datasets.epoch import Block
from relight.runtime.datasets.splitter import Splitter
from relight.runtime.datasets.trainer_datasets import TrainerDatasets
from tests.training.ranks import FolderSession


class InProcessSplitter:
    """Has the calls of the splitter's actor."""

    def __init__(self):
        table = pa.table({"id": range(10)})
        self.splitter = Splitter("train", "id", 1, lambda: iter([Block(table, table["id"])]))

    def __reduce__(self):
        return InProcessSplitter, ()

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self.splitter, name))


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "get", lambda value: value)


def resumed(folder, id_column, files):
    """The datasets of a trainer whose checkpoint holds these files, and their failures."""
    writers = {name: lambda stream, data=data: stream.write(data) for name, data in files.items()}
    if files:
        FolderSession(folder).save(writers, 7, {}, sharded=False)
    shards = {"train": DatasetShard(id_column, True, pickle.dumps(InProcessSplitter()))}
    failures = []
    return TrainerDatasets(shards, FolderSession(folder), len, failures.append), failures


def test_a_save_by_rank_0_alone_resumes_at_the_next_batch(tmp_path, caplog):
    first, _ = resumed(tmp_path, "id", {})
    batches = iter(first.open("train").iter_torch_batches(batch_size=4, prefetch_batches=3))
    assert next(batches)["id"].tolist() == [0, 1, 2, 3]
    stale = {"_datasets/name=train/epoch-0-5.parquet": print}
    FolderSession(tmp_path).save(first.with_records(stale, 1, sharded=False), 1, {}, False)

    rows = resumed(tmp_path, "id", {})[0].open("train")
    assert [row["id"] for row in rows.iter_rows()] == [4, 5, 6, 7, 8, 9]
    assert (rows.state_dict(), caplog.text) == ({"epoch_idx": 1}, "")


def test_the_wait_for_a_copy_to_the_device_comes_when_the_batch_is_handed_over(tmp_path):
    rows, waited = resumed(tmp_path, "id", {})[0].open("train"), []
    rows._get_finalize_fn = lambda device: (
        lambda batch: FinalizedData(batch, lambda: waited.append(int(batch["id"][0])))
    )
    next(iter(rows.iter_torch_batches(batch_size=2, prefetch_batches=3)))
    assert waited == [0]


def test_a_batch_that_is_taken_before_the_first_step_is_announced(tmp_path, caplog):
    datasets, _ = resumed(tmp_path, "id", {})
    next(iter(datasets.open("train").iter_batches(batch_size=2)))
    datasets.begin_steps()
    assert "`zip(state.steps(n), batches)`" in caplog.text


def test_a_job_without_an_id_column_adds_nothing_to_its_checkpoints(tmp_path, caplog):
    datasets, _ = resumed(tmp_path, None, {"model": b""})
    files = {"model": print, "_datasets/the-users": print}
    assert (datasets.with_records(files, 8, sharded=False), caplog.text) == (files, "")


def test_a_checkpoint_with_no_record_starts_at_epoch_0_and_says_so(tmp_path, caplog):
    datasets, _ = resumed(tmp_path, "id", {"model": b""})
    assert datasets.open("train").epoch == 0
    assert "step 7 holds no place in dataset 'train'" in caplog.text


def test_a_reader_that_takes_batches_ahead_of_training_is_named(tmp_path, caplog):
    rows = resumed(tmp_path, "id", {})[0].open("train")
    assert (len(list(rows.iter_batches())), caplog.text) == (1, "")
    exec("list(rows.iter_batches())", {"__name__": "lightning.pytorch.loops", "rows": rows})
    with ThreadPoolExecutor(1) as thread:
        thread.submit(list, rows.iter_rows()).result()

    assert rows.epoch == 3
    assert "read by lightning" in caplog.text and "read by a background thread" in caplog.text


def test_another_id_column_is_a_final_error(tmp_path):
    files = record.files("train", record.Progress("id", 0), {})
    datasets, failures = resumed(tmp_path, "uuid", files)
    with pytest.raises(DatasetError, match=r"by 'id', and the job's id_column is 'uuid'"):
        datasets.open("train")
    assert [failure.kind for failure in failures] == ["final"]


def test_a_save_by_url_says_that_it_cannot_hold_the_place(tmp_path, caplog):
    resumed(tmp_path, "id", {})[0].saved_url()
    assert "cannot hold the place in dataset 'train'" in caplog.text


def test_a_split_dataset_is_refused_where_ranks_must_share_their_rows(tmp_path):
    shards, failures = {"train": DatasetShard(None, True, b"")}, []
    session = FolderSession(tmp_path, SimpleNamespace(rank=0, world_size=4, dp_size=2))
    with pytest.raises(DatasetError, match="only 2 of them may have different rows"):
        TrainerDatasets(shards, session, len, failures.append).open("train")
    assert [failure.kind for failure in failures] == ["final"]
