"""Ray Train's calls against a folder. These also pin the private names that the adapter uses."""

import pytest

from relight.integrations import ray_train
from relight.schema.errors import ControllerError
from tests.integrations import jobs
from tests.training.ranks import attempt, on_ranks, saved_steps


def test_every_supported_call_answers_and_the_ranks_folders_are_merged(tmp_path):
    for seen in on_ranks(jobs.ray_train_tour, tmp_path, 2):
        assert seen == {
            "files": None,
            "broadcast": "from 0",
            "device": "cpu",
            "model": "DistributedDataParallel",
            "batches": 4,
            "started_ray": False,
        }
    (resumed,) = on_ranks(jobs.ray_train_tour, tmp_path, 1)

    assert resumed["files"] == {"model": "0", "rank-0": "0", "rank-1": "1"}
    assert saved_steps(tmp_path) == [2, 3, 6]
    assert (tmp_path / "2/model").read_text() == "1"


@pytest.fixture
def train(monkeypatch):
    import ray.train
    from ray.train.v2._internal.execution import train_fn_utils

    monkeypatch.setattr(train_fn_utils, "_train_fn_utils", ray_train.TrainCalls())
    return ray.train


def test_the_adapter_has_every_method_that_ray_calls():
    from ray.train.v2._internal.execution.train_fn_utils import TrainFnUtils

    assert TrainFnUtils.__abstractmethods__ <= set(vars(ray_train.TrainCalls))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda train: train.get_all_reported_checkpoints(), "get_all_reported_checkpoints"),
        (lambda train: train.get_context().get_storage(), "get_storage"),
        (lambda train: train.get_dataset_shard("a", state_dict={}), "state_dict"),
        (lambda train: train.report({}, checkpoint_upload_fn=print), "checkpoint_upload_fn"),
    ],
)
def test_a_call_that_is_not_supported_says_so_by_name(tmp_path, train, call, name):
    with pytest.raises(ControllerError, match=f"{name}.* is not supported"):
        attempt(lambda: call(train), tmp_path)
