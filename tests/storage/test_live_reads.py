"""Reading a run's files while it goes on saving, as over a slow link."""

import errno
import itertools
from datetime import timedelta

import pytest

import relight
from relight.errors import CheckpointDamaged, Refused, StorageError
from relight.job.model import Job
from relight.run.model import now
from relight.run.records import Claimed
from relight.storage import checkpoints, holds, outputs, paths, transfer
from relight.storage.backends.disk import Disk
from relight.storage.managing import forks
from relight.storage.runlog import lease, reader
from relight.storage.store import Store
from tests.storage.owners import LONG_S, commit, finish, folders, own, put, steps


class SlowLink(Disk):
    """A reader's view of the storage. The run saves again before each of its requests."""

    def __init__(self, root, save_again, may_write):
        super().__init__(root)
        self.save_again, self.may_write = save_again, may_write

    def read(self, path, offset, limit):
        if "/log/" not in path:
            self.save_again(path)
        return super().read(path, offset, limit)

    def write(self, path, data, durable):
        if paths.HOLDS in path and not self.may_write:
            raise PermissionError(errno.EACCES, "Permission denied")
        super().write(path, data, durable)


@pytest.fixture
def live(disk):
    log = own(disk, lease_s=LONG_S)
    commit(log, put(log, 1), keep=1)
    return log


def through_slow_link(log, *, may_write=True, saves=None):
    """The storage, as seen by a reader whose every download outlasts a checkpoint."""
    later = iter(saves or itertools.count(2))

    def save_again(path):
        if "/run/checkpoints/" in path and (step := next(later, None)):
            commit(log, put(log, step), keep=1)

    storage = Store(log.store.url.removesuffix("/run"))
    storage._backend = SlowLink(storage.url, save_again, may_write)
    return storage


def fetched(storage, tmp_path, **options):
    return (relight.fetch(storage, "run", tmp_path / "out", **options) / "weights").read_bytes()


def promoted(storage, tmp_path):
    model = relight.promote(storage, "run")
    weights = (model.fetch(tmp_path / "out") / "weights").read_bytes()
    assert weights == b"step %d" % model.step
    return weights


def forked(storage, tmp_path, meanwhile=lambda: None):
    origin = forks.origin_for(storage, Job(entrypoint="a.py:f", start_from="run"), None)
    claimed = Claimed(owner=lease.this_process(), parent=origin.parent)
    log = lease.claim(storage, "fork", lambda _: claimed)
    meanwhile()
    [copy] = forks.copy(log, origin).checkpoints
    assert reader.replay(log.store).parent.step == copy.step
    return log.store.read(f"{copy.folder}/weights")


@pytest.mark.parametrize("read", [fetched, promoted, forked])
def test_a_checkpoint_is_read_whole_though_the_run_retires_it_meanwhile(live, tmp_path, read):
    assert read(through_slow_link(live), tmp_path) == b"step 1"
    assert 1 not in steps(live.run)
    assert folders(live) == {live.run.checkpoints[-1].folder}
    assert live.store.names(paths.HOLDS) == []


@pytest.mark.parametrize("read", [fetched, promoted, forked])
def test_a_reader_that_may_not_write_takes_the_next_checkpoint(live, tmp_path, read, caplog):
    assert read(through_slow_link(live, may_write=False, saves=[2, 3]), tmp_path) == b"step 3"
    assert "damaged" not in caplog.text


def test_a_reader_that_never_catches_up_is_told_why_and_not_of_damage(live, tmp_path):
    with pytest.raises(StorageError, match=r"is sound.*may write to"):
        fetched(through_slow_link(live, may_write=False), tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_fork_whose_checkpoint_is_retired_before_the_copy_records_the_next(disk, live, tmp_path):
    assert forked(disk, tmp_path, lambda: commit(live, put(live, 2), keep=1)) == b"step 2"
    assert reader.read_entry(disk.at("fork"), 1).format == 3


def test_real_damage_in_a_live_run_is_still_named(disk, live, tmp_path):
    live.store.write(f"{live.run.checkpoints[0].folder}/weights", b"step 9")
    with pytest.raises(CheckpointDamaged, match="Every checkpoint of run is damaged"):
        fetched(disk, tmp_path)


def test_a_hold_outlasts_the_clean_up_and_that_of_a_dead_reader_expires(live, monkeypatch):
    held = live.run.checkpoints[0].folder
    with holds.Hold(live.store, held):
        commit(live, put(live, 2), keep=1)
        checkpoints.delete_unneeded(live)
        assert held in folders(live)
        monkeypatch.setattr(holds, "now", lambda: now() + timedelta(seconds=holds.EXPIRY_S))
        checkpoints.delete_unneeded(live)
        assert held not in folders(live) and live.store.names(paths.HOLDS) == []


def test_reading_an_ended_run_writes_nothing(disk, live, tmp_path, monkeypatch):
    finish(live)
    monkeypatch.setattr(Disk, "write", lambda *_: pytest.fail("it wrote to the storage"))
    assert fetched(disk, tmp_path) == b"step 1"


@pytest.mark.parametrize("id_is_reused", [False, True])
def test_a_resume_is_refused_if_its_run_is_deleted_before_it_claims(disk, live, id_is_reused):
    with lease.resuming(finish(live)):
        finish(own(disk))
        relight.delete(disk, "run")
        if id_is_reused:
            with lease.resuming(finish(own(disk, "other"))):
                finish(own(disk))
        before = disk.sizes()
        with pytest.raises(Refused, match="deleted while its resume was starting"):
            own(disk)
    assert disk.sizes() == before


def test_a_mounted_bucket_without_hard_links_is_refused_with_the_way_out(disk, monkeypatch):
    def link(source, target):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("os.link", link)
    with pytest.raises(Refused, match=r"hard links.*the bucket's URL"):
        disk.probe()


def test_a_hold_that_the_owner_may_not_read_does_not_stop_its_retention(live, monkeypatch):
    denied, names = [], Disk.names

    def closed(disk, folder, after):
        if folder.endswith(paths.HOLDS):
            denied.append(folder)
            raise PermissionError(errno.EACCES, "Permission denied")
        return names(disk, folder, after)

    monkeypatch.setattr(Disk, "names", closed)
    newest = commit(live, put(live, 2), keep=1)
    assert denied and folders(live) == {newest.folder}


def test_an_output_is_fetched_whole_though_the_run_replaces_it_meanwhile(disk, live, tmp_path):
    def store_output(number):
        content = transfer.describe(f"node/files/{number}", data := memoryview(b"%d" % number))
        transfer.upload(live.store, paths.OUTPUTS, {content.name: data})
        where = {"rank": 0, "world_size": 1, "attempt": 1, "mode": 0o644, "mtime_ns": 0}
        manifest = outputs.Manifest(
            versions=[outputs.Version(name="log", content=content, **where)]
        )
        outputs.publish(live.store, "node", manifest, [f"node/files/{number - 1}"])

    store_output(1)
    storage = Store(disk.url)
    storage._backend = SlowLink(disk.url, lambda path: "/files/" in path and store_output(2), True)
    assert (relight.fetch(storage, "run", tmp_path / "a", outputs=True) / "log").read_text() == "1"
    assert (relight.fetch(disk, "run", tmp_path / "b", outputs=True) / "log").read_text() == "2"
