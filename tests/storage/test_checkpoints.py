import errno
import math
import mmap
import os
import random
import tracemalloc
from pathlib import Path

import pytest

from relight.errors import CheckpointDamaged, ControllerError, Replaced, StorageError
from relight.job.sections import Checkpoints
from relight.run.model import Commit
from relight.run.records import Damaged, Rewound
from relight.storage import checkpoints, paths, transfer
from relight.storage.backends.base import temporary
from relight.storage.managing import runs
from relight.storage.runlog import reader
from relight.storage.threads import spawn
from tests.s3 import MINIO
from tests.storage.owners import commit, folders, own, put, save, steps
from tests.waiting import until


def restore(log, saved, dest: Path) -> dict[str, bytes]:
    transfer.download(log.store, saved.folder, saved.files, dest)
    return files_in(dest)


def files_in(folder: Path) -> dict[str, bytes]:
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def open_uploads(server, store, path: str) -> list:
    bucket, _, key = f"{store.url}/{path}".removeprefix("s3://").partition("/")
    return server.client().list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads", [])


def test_a_checkpoint_comes_back_as_it_went(storage, large, tmp_path):
    files = {"model/large": large, "empty": b"", "a[1] é.pt": b"odd", "a1 é.pt": b"plain"}
    log = own(storage)
    saved = save(log, 1, files)
    assert restore(log, saved, tmp_path / "out") == files
    assert set(log.store.sizes(saved.folder)) == set(files)
    assert checkpoints.problems(log.store, saved, hashes=True) == []


@pytest.mark.slow
def test_many_small_files_cross_a_page_of_the_listing_and_of_the_delete(storage, tmp_path):
    count = 10_000 if storage.is_local and MINIO else 1_010
    files = {f"{n % 10}/{n}": b"%d" % n for n in range(count)}
    log = own(storage)
    saved = save(log, 1, files)
    assert checkpoints.problems(log.store, saved, hashes=False) == []
    if storage.is_local:
        assert restore(log, saved, tmp_path / "out") == files
    checkpoints.retire(log, [saved.index])
    assert folders(log) == set()


def test_a_transfer_holds_a_few_parts_and_lets_go_of_the_caller_s_memory(disk, tmp_path):
    with mmap.mmap(-1, 256 * 2**20) as memory:  # it cannot be closed while any view of it lives
        tracemalloc.start()
        try:
            file = transfer.describe("large", memoryview(memory))
            transfer.upload(disk, "c", {"large": memoryview(memory)})
            transfer.download(disk, "c", [file], tmp_path / "out")
            assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("name", ["../up", "/root", "a/../b", "", "bad\udcff"])
def test_a_file_name_that_is_not_plain_is_refused(name):
    with pytest.raises(ControllerError, match="cannot be a file of a checkpoint"):
        transfer.describe(name, memoryview(b""))


@pytest.mark.parametrize(
    ("content", "problem", "listed"),
    [
        (None, "bad is missing", True),
        (b"", "bad is cut short: 0 of 4 bytes", True),
        (b"goodness", "bad is longer than its 4 bytes", True),
        (b"evil", "bad does not match its hash", False),
    ],
)
def test_damage_is_named_and_never_handed_over(storage, tmp_path, content, problem, listed):
    log = own(storage)
    saved = save(log, 1, {"fine": b"fine", "bad": b"good"})
    log.store.remove([f"{saved.folder}/bad"])
    if content is not None:
        log.store.write(f"{saved.folder}/bad", content)
    assert checkpoints.problems(log.store, saved, hashes=True) == [problem]
    assert checkpoints.problems(log.store, saved, hashes=False) == [problem] * listed
    with pytest.raises(CheckpointDamaged, match=problem):
        restore(log, saved, tmp_path / "out")
    assert files_in(tmp_path / "out") == {"fine": b"fine"}


def test_a_file_is_read_to_its_real_end_and_no_further(storage, large):
    log = own(storage)
    saved = save(log, 1, {"large": large, "next": b"fine"})
    claimed = saved.files[0].model_copy(update={"size_bytes": 2**60})
    assert transfer.wrong_contents(log.store.at(saved.folder), [claimed, saved.files[1]]) == [
        f"large is cut short: {len(large)} of {2**60} bytes"
    ]


@pytest.mark.parametrize("kind", ["403", "503"])
def test_storage_that_does_not_answer_is_not_damage(s3, proxy, tmp_path, kind):
    log = own(s3)
    saved, fault = save(log, 1), proxy.inject(kind)
    store = log.store.until(lambda: fault.fired > 0)
    for hashes in (False, True):
        with pytest.raises(StorageError):
            checkpoints.problems(store, saved, hashes=hashes)
    with pytest.raises(StorageError):
        transfer.download(store, saved.folder, saved.files, tmp_path)
    assert fault.fired


def full(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_is_not_damage_and_leaves_earlier_checkpoints_whole(
    disk, large, tmp_path, monkeypatch
):
    log = own(disk)
    saved = save(log, 1)
    log.store = log.store.within(0.2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        with pytest.raises(StorageError, match="No space left"):
            save(log, 2, {"large": large})
        with pytest.raises(StorageError, match=r"Cannot write a checkpoint to .*No space left"):
            restore(log, saved, tmp_path / "out")
    assert (folders(log), runs.verify(disk, "run")) == ({saved.folder}, [])


@pytest.mark.parametrize("request_of", [r"\?uploads", "partNumber=2", r"\?uploadId=[^&]*$"])
def test_a_large_upload_survives_a_lost_reply_at_each_stage(s3, server, proxy, large, request_of):
    log = own(s3)
    fault = proxy.inject("lost_reply", path=request_of, times=1)
    saved = save(log, 1, {"large": large})
    assert fault.fired == 1
    checkpoints.delete_unneeded(log)
    assert checkpoints.problems(log.store, saved, hashes=True) == []
    assert list(log.store.sizes(saved.folder)) == ["large"]
    assert open_uploads(server, log.store, f"{saved.folder}/large") == []


def test_an_upload_that_fails_for_good_gives_the_cause_and_aborts(s3, server, proxy, large):
    fault = proxy.inject("403", path="partNumber=2")
    with pytest.raises(StorageError, match="c/large: access denied"):
        transfer.upload(s3, "c", {"large": memoryview(large)})
    assert fault.fired
    assert (s3.sizes(), open_uploads(server, s3, "c/large")) == ({}, [])


def test_an_abandoned_upload_stops_retrying(s3, proxy, large):
    fault = proxy.inject("503", path="partNumber")
    with pytest.raises(StorageError):
        transfer.upload(s3, "c", {"large": memoryview(large)}, abandoned=lambda: fault.fired > 0)
    assert 0 < fault.fired <= 2
    assert s3.sizes() == {}


def test_keep_every_keeps_the_first_checkpoint_from_each_multiple_on(disk):
    log = own(disk)
    for step in range(10, 91, 10):
        commit(log, put(log, step), keep=1, keep_every=25)
    assert [each.step for each in log.run.checkpoints] == [30, 50, 80, 90]


def test_keep_1_with_best_keeps_the_newest_and_the_best_by_the_log_s_order(disk):
    log = own(disk, checkpoint={"best": {"metric": "loss"}})
    for step, loss in enumerate([math.nan, 0.5, 0.2, -math.inf, None, "0", 0.2, 0.9], start=1):
        commit(log, put(log, step, loss=loss), keep=1)
        for path in Path(disk.url).rglob("*"):
            os.utime(path, (0, random.Random(str(path)).randrange(10**9)))
    assert steps(reader.replay(log.store)) == [3, 8]
    assert folders(log) == {saved.folder for saved in log.run.checkpoints}


def test_a_second_save_at_a_step_replaces_the_first(disk, tmp_path):
    log = own(disk)
    save(log, 5, {"w": b"first"})
    second = save(log, 5, {"w": b"second"})
    assert (log.run.checkpoints, folders(log)) == ((second,), {second.folder})
    assert restore(log, second, tmp_path / "out") == {"w": b"second"}


def test_the_restore_point_stays_until_it_is_trimmed(disk):
    log = own(disk)
    pinned = save(log, 5).index
    for step in (5, 6, 7):
        commit(log, put(log, step), pinned, keep=1)
    assert [saved.index for saved in log.run.checkpoints] == [pinned, pinned + 3]
    trimmed = checkpoints.trim(log, Checkpoints(keep=1))
    assert (steps(trimmed), len(folders(log))) == ([7], 1)
    assert checkpoints.trim(log, Checkpoints(keep=1)).log_length == trimmed.log_length


def test_checkpoints_set_aside_stay_until_their_step_is_passed(disk):
    log = own(disk)
    _, _, newest = (save(log, step) for step in (10, 20, 30))
    log.append(Damaged(commit=newest.index, problem="weights is missing"))
    log.append(Rewound(step=10))
    save(log, 20)
    checkpoints.delete_unneeded(log)
    assert (steps(log.run), [a.commit for a in log.run.set_aside]) == ([10, 20], [newest])
    assert folders(log) == {saved.folder for saved in checkpoints.stored(log.run)}


def test_a_url_checkpoint_is_neither_checked_nor_deleted(disk):
    disk.write("mine/weights", b"theirs")
    log = own(disk)
    saved = commit(log, Commit(step=1, attempt=1, url=f"file://{disk.url}/mine"))
    assert checkpoints.problems(log.store, saved, hashes=True) == []
    commit(log, put(log, 2), keep=1)
    assert (steps(log.run), disk.read("mine/weights")) == ([2], b"theirs")


def test_a_failed_delete_is_left_to_the_clean_up(s3, proxy):
    log = own(s3)
    save(log, 1)
    with proxy.inject("403", method="DELETE") as fault:
        newest = commit(log, put(log, 2), keep=1)
    assert (fault.fired, len(folders(log))) == (1, 2)
    checkpoints.delete_unneeded(log)
    assert folders(log) == {newest.folder}


def test_a_commit_through_an_outage_is_written_once(s3, proxy):
    log = own(s3)
    saved = put(log, 1)
    with proxy.inject("503") as fault:
        committing = spawn(lambda: commit(log, saved))
        until(lambda: fault.fired >= 3)
    committed = committing.result()
    assert reader.load(log.store).checkpoints == (committed,)


def test_a_commit_that_seemed_to_fail_is_neither_deleted_nor_doubled(s3, proxy):
    log = own(s3)
    saved = put(log, 1)
    proxy.inject("lost_reply", method="PUT", path="/log/", times=1)
    with proxy.inject("403", path="/log/") as fault, pytest.raises(StorageError):
        commit(log, saved)
    assert fault.fired
    checkpoints.delete_unneeded(log)
    commit(log, saved)
    assert (log.run.log_length, steps(log.run), runs.verify(s3, "run")) == (2, [1], [])


def test_the_clean_up_takes_what_a_killed_save_left(storage, large):
    first = own(storage)
    kept = save(first, 1)
    half = put(first, 2)
    first.store.begin(f"{half.folder}/large", len(large)).put(0, 0, large[:100])
    if storage.is_local:
        first.store.write(temporary("log/"), b"half a record")
    second = own(storage)
    checkpoints.delete_unneeded(second)
    assert folders(second) == {kept.folder}
    assert not any(path.endswith(".tmp") for path in second.store.sizes())


def test_the_clean_up_aborts_the_open_uploads_of_its_run_and_term_only(s3, server):
    log, other = own(s3), own(s3, "run2")
    mine, later = (f"{paths.checkpoint_folder(term, 1, 1, 0)}/large" for term in (0, 1))
    begun = [(log.store, mine), (log.store, later), (other.store, mine)]
    for store, path in begun:
        store.begin(path, 2**30)
    assert [len(open_uploads(server, *upload)) for upload in begun] == [1, 1, 1]
    checkpoints.delete_unneeded(log)
    assert [len(open_uploads(server, *upload)) for upload in begun] == [0, 1, 1]


def test_the_clean_up_works_without_the_right_to_list_uploads(s3, proxy, caplog):
    log = own(s3)
    put(log, 1)
    fault = proxy.inject("403", method="GET", path=r"\?uploads")
    checkpoints.delete_unneeded(log)
    assert (fault.fired, folders(log)) == (1, set())
    assert "cannot be aborted" in caplog.text


def test_an_owner_that_wakes_after_a_takeover_harms_nothing(storage):
    first = own(storage)
    inherited = save(first, 1)
    second = own(storage, host="second")
    committed, uploading = save(second, 2), put(second, 3)
    second.store.write(draft := temporary("log/"), b"")
    late = put(first, 2)
    checkpoints.delete_unneeded(first)
    with pytest.raises(Replaced, match="on second"):
        commit(first, late, keep=1)
    checkpoints.delete_unneeded(first)
    assert folders(second) == {inherited.folder, committed.folder, uploading.folder}
    assert (second.store.read(draft), reader.load(second.store)) == (b"", second.run)
