"""A failure names its seed. RELIGHT_TEST_SEEDS=START:STOP runs others."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest
import tenacity

from relight.storage import checkpoints, paths
from relight.storage.runlog import reader
from relight.storage.runlog.log import Log
from relight.storage.store import Store
from tests.storage.simulation import ODDS, Simulation

SEEDS = range(*map(int, os.environ.get("RELIGHT_TEST_SEEDS", "0:60").split(":")))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(tenacity.nap, "time", SimpleNamespace(sleep=lambda seconds: None))


def simulate(seeds) -> Counter[str]:
    seen = Counter()
    for seed in seeds:
        simulation = Simulation(seed)
        simulation.run()
        seen += simulation.seen
    return seen


def test_there_is_one_writer_no_commit_is_lost_and_no_live_file_is_deleted():
    seen = simulate(SEEDS)
    assert seen.keys() >= {*ODDS, "commits", "Ended", "Replaced", "RunIsLive", "StorageError"}
    assert seen["borrowed"] > len(SEEDS)


def test_a_seed_replays_exactly():
    first, second = Simulation(7), Simulation(7)
    first.run()
    second.run()
    assert (first.trace, list(first.files)) == (second.trace, list(second.files))


def test_it_catches_fencing_being_taken_out(monkeypatch):
    """An owner that finds its index taken catches up and takes the next."""
    write = Log._write

    def write_at_the_end(log, entry, data):
        if entry.record.kind != "claimed":
            log.run = reader.load(log.store)
        write(log, entry, data)

    monkeypatch.setattr(Log, "_write", write_at_the_end)
    with pytest.raises(AssertionError, match=r"two writers|written twice"):
        simulate(range(100))


def test_it_catches_a_create_that_overwrites(monkeypatch):
    monkeypatch.setattr(Store, "create", lambda store, path, data: not store.write(path, data))
    with pytest.raises(AssertionError, match="two writers"):
        simulate(range(100))


def test_it_catches_a_clean_up_that_takes_a_later_term_s_files(monkeypatch):
    monkeypatch.setattr(paths, "term_of", lambda path: 0)
    with pytest.raises(AssertionError, match="a live file is gone"):
        simulate(range(100))


def test_it_catches_a_borrowed_file_being_deleted_with_its_checkpoint(monkeypatch):
    monkeypatch.setattr(checkpoints, "_borrowed", lambda run: set())
    with pytest.raises(AssertionError, match="a live file is gone"):
        simulate(range(100))


def test_it_catches_a_clean_up_that_does_not_settle_first(monkeypatch):
    delete_unneeded = checkpoints.delete_unneeded

    def hasty(log):
        delete_unneeded(SimpleNamespace(**vars(log), settle=lambda: log.run, check=log.check))

    monkeypatch.setattr(checkpoints, "delete_unneeded", hasty)
    with pytest.raises(AssertionError, match="a live file is gone"):
        simulate(range(1000))
