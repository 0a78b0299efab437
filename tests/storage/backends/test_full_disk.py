"""A disk that is really full is waited for, and named."""

import time

import pytest

from relight.errors import Refused, StorageError
from relight.run.events import Line
from relight.storage import transfer
from relight.storage.journal import Journal, read_lines
from relight.storage.managing import runs
from relight.storage.runlog import lease
from relight.storage.runlog.heartbeat import Heartbeat, read_beat
from relight.storage.store import Store
from relight.storage.threads import spawn
from tests.disks import full, small_disk
from tests.storage.owners import finish, folders, own, save
from tests.waiting import until

pytestmark = pytest.mark.slow  # needs root


@pytest.fixture
def mount(tmp_path, monkeypatch):
    monkeypatch.setattr("relight.bounds.SILENT_RETRIES_S", 0)
    with small_disk(tmp_path / "small") as folder:
        yield folder


def once_it_has_waited(call, mount, caplog, spare_bytes=0):
    """Free the disk once the call has warned of it, and return the call's result."""
    with full(mount, spare_bytes):
        running = spawn(call)
        until(lambda: running.done() or f"the disk at {mount} is full" in caplog.text)
        assert not running.done(), running.exception()
    return running.result()


def test_the_log_waits_for_room(mount, caplog):
    log = own(storage := Store(mount / "runs"))
    assert once_it_has_waited(lambda: finish(log), mount, caplog).status == "FINISHED"
    assert runs.verify(storage, "run") == []


@pytest.mark.parametrize("spare_bytes", [0, 2**20])
def test_an_upload_waits_for_room(mount, caplog, large, spare_bytes):
    log = own(storage := Store(mount / "runs"))
    files = {"large": large, "small": b"x"}
    saved = once_it_has_waited(lambda: save(log, 1, files), mount, caplog, spare_bytes)
    assert (set(log.store.sizes(saved.folder)), runs.verify(storage, "run")) == (set(files), [])


def test_the_journal_loses_nothing(mount, caplog):
    log = own(Store(mount / "runs"))
    journal = Journal(log.store, log.term)
    with full(mount):
        journal.add_lines([Line(1, 0, time.time(), "kept")])
        until(lambda: f"the disk at {mount} is full" in caplog.text, timeout_s=20)
    journal.close()
    assert [line.text for line in read_lines(log.store)] == ["kept"]


def test_the_lease_stays_live_so_that_nobody_takes_the_run(mount):
    log = own(storage := Store(mount / "runs"), lease_s=5)
    with Heartbeat(log):
        until(lambda: read_beat(log.store, log.term))
        with full(mount):
            for _ in range(2):  # a beat may have begun while there was room
                assert lease.is_live(storage, "run")
            assert until(lambda: read_beat(log.store, log.term)).count > 2


def test_a_download_waits_for_room_on_its_own_disk(disk, mount, caplog, large):
    saved = save(log := own(disk), 1, {"large": large})

    def download():
        transfer.download(log.store, saved.folder, saved.files, mount / "restore")

    once_it_has_waited(download, mount, caplog, spare_bytes=5 * 2**20 + 4096)
    assert (mount / "restore/large").read_bytes() == large


def test_a_disk_that_stays_full_is_named_and_keeps_no_half_file(disk, mount, large):
    log = own(Store(mount / "runs"))
    first, elsewhere = save(log, 1), save(own(disk), 1, {"large": large})
    log.store, source = log.store.within(0.3), disk.at("run").within(0.3)
    cause = f"within 0.3 s: the disk at {mount} is full"
    with full(mount, spare_bytes=2**20):
        with pytest.raises(StorageError, match=cause):
            save(log, 2, {"large": large})
        with pytest.raises(StorageError, match=cause):
            transfer.download(source, elsewhere.folder, elsewhere.files, mount / "restore")
    assert (folders(log), list((mount / "restore").iterdir())) == ({first.folder}, [])


def test_the_probe_does_not_wait(mount):
    with full(mount), pytest.raises(Refused, match=f"runs: the disk at {mount} is full"):
        Store(mount / "runs").probe()
