import os
import pickle

import pytest

import relight
from relight.errors import CheckpointDamaged, Refused, RunNotFound, StorageError
from relight.run.model import Commit
from relight.storage import models, transfer
from relight.storage.runlog.heartbeat import Heartbeat
from relight.storage.runlog.retraining_lock import acquire_lock
from relight.storage.threads import in_order, spawn
from tests.storage.owners import BRIEF_S, LONG_S, commit, finish, own, save
from tests.waiting import until


def copies(storage) -> list[str]:
    return storage.names("_models/net/files")


def test_a_published_model_outlives_its_run(storage, large, tmp_path):
    assert relight.read_model(storage, "net") is None
    log = own(storage)
    saved = save(log, 7, {"large": large, "a/b": b"small"}, loss=0.5)
    model = models.publish(storage, finish(log), saved, after=None)
    relight.delete(storage, "run")
    assert (model.version, model.run_id, model.step, model.metrics) == (1, "run", 7, {"loss": 0.5})
    assert relight.read_model(storage, "net") == relight.read_model(storage, "net", 1) == model
    assert (model.fetch(tmp_path / "out") / "large").read_bytes() == large
    transfer.download(storage, models.folder_of(model), model.files[1:], tmp_path / "warm")
    assert (tmp_path / "warm/a/b").read_bytes() == b"small"


def test_a_model_is_read_where_it_lies_whatever_name_it_was_given(disk):
    save(own(disk), 1)
    relight.promote(disk, "run")
    os.rename(f"{disk.url}/_models/net", f"{disk.url}/_models/moved")
    model = relight.read_model(disk, "moved")
    assert (model.name, disk.read(f"{models.folder_of(model)}/weights")) == ("moved", b"step 1")


def test_of_rival_promotions_one_wins_and_the_rest_leave_nothing(storage):
    log = own(storage)
    saved = save(log, 1)
    results = in_order(lambda _: models.publish(storage, log.run, saved, after=None), range(6), 6)
    [winner] = filter(None, results)
    assert models.publish(storage, log.run, saved, after=None) is None
    assert copies(storage) == [winner.url.rpartition("/")[2]]
    assert models.publish(storage, log.run, saved, after=1, metrics={"f1": 1}).metrics == {"f1": 1}


def test_a_promotion_whose_reply_is_lost_makes_one_version(s3, proxy):
    save(own(s3), 1)
    fault = proxy.inject("lost_reply", method="PUT", path="/versions/", times=1)
    assert (relight.promote(s3, "run").version, fault.fired) == (1, 1)


@pytest.mark.parametrize("content", [b"", b"step 2"])
def test_a_damaged_checkpoint_is_not_promoted(disk, content):
    log = own(disk)
    log.store.write(f"{save(log, 1).folder}/weights", content)
    with pytest.raises(CheckpointDamaged, match="weights"):
        relight.promote(disk, "run")
    assert disk.names() == ["run"]


def test_a_url_checkpoint_is_copied_if_it_can_be_read(disk, tmp_path):
    log = own(disk)
    commit(log, Commit(step=1, attempt=1, url=f"file://{disk.url}/mine"))
    with pytest.raises(StorageError, match=r"saved as a URL.*mine is not a folder with files"):
        relight.promote(disk, "run")
    disk.write("mine/weights", b"theirs")
    model = relight.promote(disk, "run")
    disk.remove(["mine/weights"])
    assert (model.fetch(tmp_path / "out") / "weights").read_bytes() == b"theirs"


@pytest.mark.parametrize(
    ("job", "step"),
    [
        ({}, 3),
        ({"promote": {"metric": "score", "mode": "max", "min_delta": 0}}, 2),
        ({"promote": None, "checkpoint": {"best": {"metric": "score", "mode": "min"}}}, 1),
        ({"promote": {"metric": "absent"}}, 3),
        ({"checkpoint": "from another release"}, 3),
    ],
)
def test_promotion_by_hand_takes_the_best_or_else_the_newest(disk, job, step):
    log = own(disk, **job)
    for number, score in enumerate([0.1, 0.9, 0.5], start=1):
        save(log, number, score=score)
    assert relight.promote(disk, "run").step == step


def test_rolling_back_works_after_the_run_is_deleted(disk, tmp_path):
    for run_id, step in (("old", 1), ("new", 2)):
        log = own(disk, run_id)
        save(log, step)
        finish(log)
        relight.promote(disk, run_id)
    relight.delete(disk, "old")
    assert relight.promote(disk, "old").version == 3
    for source, weights in (("net@latest", b"step 1"), ("net@2", b"step 2")):
        assert (relight.fetch(disk, source, tmp_path / source) / "weights").read_bytes() == weights
    with pytest.raises(RunNotFound):
        relight.promote(disk, "old", step=5)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("net@9", "The latest version is 1"),
        ("net@best", "names no version"),
        ("nut@latest", "None was promoted"),
        ("../net@1", "cannot be a model name"),
    ],
)
def test_fetching_a_model_that_is_not_there_says_what_is(disk, tmp_path, source, message):
    save(own(disk), 1)
    relight.promote(disk, "run")
    with pytest.raises(Refused, match=message):
        relight.fetch(disk, source, tmp_path / "out")


def test_a_model_carries_no_credential(s3, server):
    save(own(s3), 1)
    model = relight.promote(s3, "run")
    assert server.secret.encode() not in pickle.dumps(model) + repr(model).encode()
    assert pickle.loads(pickle.dumps(model)).url == model.url


def test_a_live_retraining_holds_the_lock_until_it_ends(storage):
    for _ in range(2):
        assert acquire_lock(storage, "net", "first", LONG_S) is None
    log = own(storage, "first", lease_s=5)
    with Heartbeat(log):
        assert acquire_lock(storage, "net", "second", LONG_S) == "first"
        assert acquire_lock(storage, "another", "second", LONG_S) is None
    finish(log)
    assert acquire_lock(storage, "net", "second", LONG_S) is None


def test_a_holder_that_died_never_came_or_is_damaged_blocks_nothing(disk):
    assert acquire_lock(disk, "net", "never-came", BRIEF_S) is None
    assert acquire_lock(disk, "net", "died", BRIEF_S) is None
    own(disk, "died")
    assert acquire_lock(disk, "net", "damaged", BRIEF_S) is None
    own(disk, "damaged").store.write("log/0000000001.json", b"?")
    assert acquire_lock(disk, "net", "next", BRIEF_S) is None


def test_a_holder_about_to_resume_its_ended_run_is_waited_for(s3, proxy):
    finish(own(s3, "first"))
    assert acquire_lock(s3, "net", "first", LONG_S) is None
    proxy.requests.clear()
    rival = spawn(lambda: acquire_lock(s3, "net", "second", LONG_S))
    until(lambda: sum("first/summary" in path for _, path in proxy.requests) >= 3)
    with Heartbeat(own(s3, "first", lease_s=5)):
        assert rival.result() == "first"
