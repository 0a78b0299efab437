import json
import math
from pathlib import Path

import pytest

from relight.errors import Refused, Replaced, StorageError
from relight.run.model import Commit
from relight.run.records import AttemptStarted, Retired, Rewound
from relight.storage import paths
from relight.storage.managing import runs
from relight.storage.runlog import reader
from relight.storage.runlog.log import SUMMARY_EVERY
from relight.storage.threads import each
from tests.storage.owners import commit, finish, own, save, steps


def attempt(number: int) -> AttemptStarted:
    return AttemptStarted(number=number, workers=2, from_step=0)


@pytest.fixture
def log(disk):
    """Its summary is followed by a few records."""
    log = own(disk)
    for step in range(1, SUMMARY_EVERY + 4):
        save(log, step)
    return log


def test_readers_see_what_the_owner_sees(storage):
    log = own(storage)
    log.append(attempt(1))
    for step in range(1, SUMMARY_EVERY + 2):
        commit(log, Commit(step=step, attempt=1, url="s3://mine", metrics={"a": (1, math.inf)}))
    save(log, 99)
    assert reader.load(log.store) == reader.replay(log.store) == log.run
    assert log.run.checkpoints[-1].url.startswith(f"{storage.url}/run/checkpoints/")


def test_appends_from_many_threads_each_get_an_index(disk):
    log = own(disk)
    each(lambda number: log.append(attempt(number)), range(40), workers=8)
    assert sorted(a.number for a in reader.replay(log.store).attempts) == list(range(40))


def test_a_replaced_owner_adds_nothing_and_says_why(storage):
    first = own(storage, host="first")
    second = own(storage, host="second")
    for _ in range(2):
        with pytest.raises(Replaced, match=r"Run run was taken over by process \d+ on second at"):
            first.append(attempt(1))
    assert reader.load(first.store) == second.run


def test_a_lost_reply_writes_the_record_once(s3, proxy):
    log = own(s3)
    fault = proxy.inject("lost_reply", method="PUT", path="/log/", times=2)
    log.append(attempt(1))
    assert fault.fired == 2
    assert len(reader.load(log.store).attempts) == 1


@pytest.mark.parametrize("kind", ["lost_reply", "503"])
@pytest.mark.parametrize(("then", "numbers"), [(1, [1]), (2, [1, 2])])
def test_an_append_that_failed_is_settled_by_the_next(s3, proxy, kind, then, numbers):
    log = own(s3)
    fault = proxy.inject(kind, method="PUT", path="/log/")
    log.store = log.store.until(lambda: fault.fired > 0)
    with fault, pytest.raises(StorageError):
        log.append(attempt(1))
    assert fault.fired
    log.append(attempt(then))
    assert [a.number for a in reader.replay(log.store).attempts] == numbers


def test_a_long_log_opens_in_few_requests(s3, proxy):
    log = own(s3)
    while log.run.log_length < 4 * SUMMARY_EVERY - 1:
        log.append(Retired(commits=()))
    proxy.requests.clear()
    assert runs.read_run(s3, "run").log_length == log.run.log_length
    assert len(proxy.requests) <= SUMMARY_EVERY + 2 < 20


def test_a_summary_that_cannot_be_written_fails_no_append(s3, proxy):
    fault = proxy.inject("403", method="PUT", path="summary")
    ended = finish(own(s3))
    assert fault.fired
    assert runs.read_run(s3, "run") == ended


@pytest.mark.parametrize(
    "spoil",
    [
        Path.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes().replace(b'"name":"net"', b'"name":"nut"')),
    ],
)
def test_a_damaged_summary_falls_back_to_the_log(log, spoil):
    spoil(Path(log.store.url, paths.SUMMARY))
    assert reader.load(log.store) == log.run


@pytest.mark.parametrize(
    "spoil",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes().replace(b'"attempt":1', b'"attempt":2')),
    ],
)
def test_a_damaged_record_is_an_error_and_never_a_shorter_run(disk, log, spoil):
    path = Path(log.store.url, paths.record(SUMMARY_EVERY + 1))
    spoil(path)
    for use in (runs.read_run, own):
        with pytest.raises(StorageError, match=path.name):
            use(disk, "run")


def test_a_log_that_lost_its_end_is_an_error(disk, log):
    log.store.remove([paths.record(finish(log).log_length - 1)])
    with pytest.raises(StorageError, match="log is damaged"):
        runs.read_run(disk, "run")


def test_verify_finds_damage_that_the_summary_hides(disk, log):
    log.store.write(paths.record(2), b"{}")
    assert steps(runs.read_run(disk, "run")) == steps(log.run)
    [problem] = runs.verify(disk, "run")
    assert paths.record(2) in problem


def test_a_newer_format_is_refused(disk, log):
    record = {**json.loads(log.store.read(paths.record(1))), "format": 4, "record": "anything"}
    log.store.write(paths.record(log.run.log_length), json.dumps(record).encode())
    with pytest.raises(Refused, match=r"has format 4.*Upgrade relight"):
        runs.read_run(disk, "run")


def test_a_huge_record_is_not_read(disk, log):
    with Path(log.store.url, paths.record(log.run.log_length)).open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(StorageError, match="larger than"):
        runs.read_run(disk, "run")


def test_a_moved_run_has_its_new_urls(disk, log):
    log.append(Rewound(step=SUMMARY_EVERY + 2))
    finish(log)
    Path(log.store.url).rename(Path(disk.url, "moved"))
    run = runs.read_run(disk, "moved")
    assert run.run_id == "moved"
    assert all(Path(c.url).is_dir() for c in (*run.checkpoints, run.set_aside[0].commit))
