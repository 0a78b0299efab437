import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

import relight
from relight.errors import (
    CheckpointDamaged,
    Refused,
    RelightError,
    Replaced,
    RunIsLive,
    RunNotFound,
    StorageError,
)
from relight.run.model import Commit, Status
from relight.run.records import Damaged, Deleted
from relight.storage import paths
from relight.storage.runlog import reader
from relight.storage.runlog.heartbeat import Heartbeat
from relight.storage.threads import spawn
from tests.storage.owners import LONG_S, commit, finish, own, save
from tests.waiting import until


def test_a_generated_id_holds_the_name_and_the_time_in_utc():
    at = datetime(2026, 1, 2, 5, 4, 5, tzinfo=timezone(timedelta(hours=2)))
    assert paths.new_run_id("net", "abc", at) == "net-20260102-030405-abc"
    assert paths.new_run_id("net", at=at) != paths.new_run_id("net", at=at)


@pytest.mark.parametrize("run_id", ["..", "a/b", "a..b", "", "_models", "a@1", "a\n", "é" * 200])
def test_an_id_that_is_not_a_plain_name_is_refused(disk, tmp_path, run_id):
    for use in (own, relight.read_run, relight.delete, relight.verify, relight.cancel):
        is_model = (use, run_id) == (relight.delete, "a@1")
        with pytest.raises(Refused, match="no model a@1" if is_model else "cannot be a run id"):
            use(disk, run_id)
    assert list(tmp_path.iterdir()) == []


def test_an_odd_id_works_and_touches_no_other_run(storage):
    for run_id in ("é a[1]", "é a1", "é a[1]x"):
        log = own(storage, run_id)
        save(log, 1)
        finish(log)
    relight.delete(storage, "é a[1]")
    assert storage.names() == ["é a1", "é a[1]x"]
    assert [relight.verify(storage, run.run_id) for run in relight.list_runs(storage)] == [[], []]


def test_a_missing_run_says_where_it_was_looked_for(place):
    url, options = place
    with pytest.raises(RunNotFound, match=f"no run 'nope' in {url}.*--storage"):
        relight.read_run(url, "nope", storage_options=options)


def test_the_list_is_newest_first_and_holds_readable_runs_only(storage, caplog):
    for run_id in ("b", "broken", "c", "a"):
        own(storage, run_id)
    own(storage, "deleted")
    relight.delete(storage, "deleted")
    for path in ("notes.txt", "data/log/today.txt", "_models/x", f"broken/{paths.record(1)}"):
        storage.write(path, b"?")
    assert [run.run_id for run in relight.list_runs(storage)] == ["a", "c", "b"]
    [warning] = caplog.messages
    assert "Run broken is left out" in warning


def test_the_list_costs_one_request_for_each_ended_run(s3, proxy):
    ended = [finish(own(s3, run_id)) for run_id in "abc"]
    proxy.requests.clear()
    assert relight.list_runs(s3) == ended[::-1]
    assert len(proxy.requests) == 1 + len(ended)


def test_the_list_sees_a_resume_whose_owner_wrote_nothing_but_its_claim(s3, proxy):
    finish(own(s3))
    proxy.inject("slow", method="PUT", path="summary", times=1, delay_s=0)
    fault = proxy.inject("403", method="PUT", path="summary")
    resumed = own(s3, lease_s=LONG_S)
    assert fault.fired
    assert relight.list_runs(s3) == [resumed.run]


def test_the_list_sees_a_resume_that_overtook_the_last_owner_s_summary(s3, proxy):
    first = own(s3)
    with proxy.inject("slow", method="PUT", path="summary", times=1, delay_s=LONG_S) as fault:
        ending = spawn(lambda: finish(first))
        until(lambda: fault.fired)
        resumed = own(s3, lease_s=LONG_S)
    ending.result()
    assert relight.list_runs(s3) == [resumed.run]


@pytest.fixture
def damaged(disk):
    """A run whose checkpoint at step 20 is cut short."""
    log = own(disk)
    save(log, 10)
    log.store.write(f"{save(log, 20).folder}/weights", b"st")
    return log


def test_verify_names_each_bad_file_also_when_it_is_set_aside(disk, damaged):
    damaged.append(Damaged(commit=damaged.run.checkpoints[-1].index, problem=""))
    damaged.store.remove([f"{damaged.run.checkpoints[0].folder}/weights"])
    found = [line.split(" (in ")[0] for line in relight.verify(disk, "run")]
    assert found == ["step 10: weights is missing", "step 20: weights is cut short: 2 of 7 bytes"]


@pytest.mark.parametrize("exists", [False, True])
def test_fetch_falls_back_with_a_warning(disk, damaged, tmp_path, caplog, exists):
    dest = tmp_path / "new/out"
    if exists:
        dest.mkdir(parents=True)
    assert relight.fetch(disk.url, "run", dest) == dest
    assert [(path.name, path.read_bytes()) for path in dest.iterdir()] == [("weights", b"step 10")]
    assert "weights is cut short" in caplog.text


def test_a_fetch_that_fails_leaves_nothing(disk, damaged, tmp_path):
    with pytest.raises(CheckpointDamaged, match="weights is cut short"):
        relight.fetch(disk, "run", tmp_path / "out", step=20)
    with pytest.raises(Refused, match=r"no checkpoint at step 15\. It has: 10, 20"):
        relight.fetch(disk, "run", tmp_path / "out", step=15)
    shutil.rmtree(damaged.run.checkpoints[0].url)
    with pytest.raises(CheckpointDamaged, match="Every checkpoint of run is damaged"):
        relight.fetch(disk, "run", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["storage"]


def test_fetch_overwrites_nothing(disk, damaged, tmp_path):
    (tmp_path / "weights").write_text("mine")
    for dest in (tmp_path, tmp_path / "weights"):
        with pytest.raises(Refused, match="is in the way"):
            relight.fetch(disk, "run", dest)
    assert (tmp_path / "weights").read_text() == "mine"


def test_fetch_reads_a_url_checkpoint(storage, tmp_path):
    storage.write("mine/a/weights", b"theirs")
    root = f"file://{storage.url}" if storage.is_local else storage.url
    commit(own(storage), Commit(step=1, attempt=1, url=f"{root}/mine"))
    assert (relight.fetch(storage, "run", tmp_path / "out") / "a/weights").read_bytes() == b"theirs"


def test_a_run_whose_owners_all_ended_is_deleted_whole_and_its_id_is_free(storage):
    for step in (1, 2):
        log = own(storage)
        log.store.begin(f"{save(log, step).folder}/large", 2**30)
        finish(log)
    relight.delete(storage, "run")
    assert storage.names() == []
    assert own(storage).term == 0


def test_delete_leaves_the_claims_that_fence_old_owners(storage):
    paused = own(storage)
    save(paused, 1)
    second = own(storage)
    finish(second)
    for _ in range(2):
        relight.delete(storage, "run")
    fence, tombstone = second.term, second.run.log_length + 1
    assert set(paused.store.sizes()) == {paths.record(fence), paths.record(tombstone)}
    with pytest.raises(Replaced):
        finish(paused)
    with pytest.raises(RunNotFound):
        relight.read_run(storage, "run")
    with pytest.raises(Refused, match="was deleted"):
        own(storage)


def test_a_live_run_is_not_deleted(disk):
    log = own(disk, lease_s=5)
    saved = save(log, 1)
    with Heartbeat(log), pytest.raises(RunIsLive):
        relight.delete(disk, "run")
    assert Path(saved.url, "weights").exists()


def test_an_interrupted_delete_can_be_repeated(s3, proxy):
    log = own(s3)
    save(log, 1)
    finish(log)
    bulk, single = (
        proxy.inject("403", method="POST"),
        proxy.inject("403", path="/log/0+1", method="DELETE"),
    )
    with bulk, single, pytest.raises(StorageError):
        relight.delete(s3, "run")
    assert single.fired
    assert log.store.read(paths.record(0)) is None
    assert relight.list_runs(s3) == []
    relight.delete(s3, "run")
    assert s3.names() == []


def test_a_run_with_a_damaged_log_can_be_deleted(disk, damaged):
    damaged.store.remove([paths.record(1)])
    relight.delete(disk, "run")
    [left] = damaged.store.sizes()
    assert left == paths.record(damaged.run.log_length)
    assert isinstance(reader.read_entry(damaged.store, damaged.run.log_length).record, Deleted)


def test_delete_leaves_a_folder_that_is_no_run(disk):
    disk.write("data/images.tar", b"precious")
    with pytest.raises(RunNotFound):
        relight.delete(disk, "data")
    assert disk.read("data/images.tar") == b"precious"


def test_cancel_asks_a_live_owner_and_waits_for_its_end(storage):
    log = own(storage, lease_s=5)
    with Heartbeat(log, on_cancel=lambda: finish(log, Status.ABORTED)):
        run = relight.cancel(storage, "run")
    assert (run.status, run.term) == (Status.ABORTED, log.term)


def test_cancel_ends_a_dead_owner_s_run_and_leaves_an_ended_one(disk):
    own(disk, "dead")
    finished = finish(own(disk, "finished"))
    assert relight.cancel(disk, "dead").status == Status.ABORTED
    assert relight.cancel(disk, "finished") == finished


def test_cancel_does_not_wait_for_ever(disk):
    with Heartbeat(own(disk, lease_s=5)), pytest.raises(RelightError, match="was asked to stop"):
        relight.cancel(disk, "run", wait_s=0)
