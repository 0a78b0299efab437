"""Real workers and trainers: a restart gets its state from memory, and waits for no upload."""

import json
import os
from functools import partial
from pathlib import Path

import pytest

import relight
from relight.runtime.controller.reporter import Watcher
from relight.runtime.protocol import buffers
from relight.storage.threads import background
from tests import plain_cluster
from tests.runtime.rescue import large_program
from tests.s3 import FaultProxy, moto_server
from tests.training.ranks import on_ranks
from tests.waiting import until


@pytest.fixture
def run(tmp_path, monkeypatch, pytestconfig):
    """Runs the program, and checks that a run which finishes ends as an unbroken one does."""
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))

    def run(config, fields=None, **options):
        job = relight.Job(
            entrypoint=f"{large_program.__file__}:train",
            workers=2,
            config=config | {"folder": str(tmp_path)},
            **{"storage": str(tmp_path / "runs"), "checkpoint": {"every_steps": 1000}}
            | (fields or {}),
        ).anchored(Path(large_program.__file__).parent)
        result = plain_cluster.run(job, "run", **options)
        assert (tmp_path / "faults").exists() == bool(config["faults"])
        if result.attempts[-1].outcome == "finished":
            (unbroken := tmp_path / "unbroken").mkdir()
            settings = config | {"faults": [], "folder": str(unbroken)}
            on_ranks(partial(large_program.train, settings), unbroken, 2)
            for end in ("end-0", "end-1"):
                assert (tmp_path / end).read_text() == (unbroken / end).read_text()
        return result

    return run


def copies(folder):
    """(attempt, rank, step, whether it was overlapped)"""
    return [tuple(json.loads(line)) for line in (folder / "copied").read_text().splitlines()]


@pytest.mark.slow
def test_sharded_state_goes_on_from_the_newest_snapshot_and_no_other_is_uploaded(run, tmp_path):
    checkpoint = {"every_steps": 1000, "keep": 100}
    result = run({"sharded": True, "steps": 40, "faults": ["kill"]}, {"checkpoint": checkpoint})

    first, second = result.attempts
    newest = max(step for attempt, rank, step, _ in copies(tmp_path) if (attempt, rank) == (1, 1))
    assert (second.restored_from, second.from_step) == ("memory", newest)
    assert first.progressed and f"step {newest} was rescued from memory" in first.note
    assert (1, 1, newest, True) in copies(tmp_path)
    assert [commit.step for commit in result.checkpoints] == [1, newest, 40]


@pytest.mark.parametrize("how", [pytest.param("lose the node", marks=pytest.mark.slow), "kill"])
def test_another_node_gets_the_state_from_a_peer_while_storage_takes_nothing(run, how):
    with moto_server() as s3, FaultProxy(s3) as proxy:
        stuck = proxy.inject("hang", path="/checkpoints/term.*-step3-")
        saved_steps = []

        class Heal(Watcher):
            def event(self, event):
                if event.kind == "report" and event.step == 5 and event.rank == 1:
                    saved_steps.append(event.run.saved_step)
                    background(lambda: until(lambda: stuck.fired) and stuck.lift())

        config = {"steps": 6, "seed": 1, "faults": [how], "fault_step": 4}
        fields = {"storage": s3.new_bucket(), "storage_options": proxy.options}
        result = run(config, fields, nodes=["first", "second"], watcher=Heal())

    assert stuck.fired and saved_steps[0] < 3
    assert (result.attempts[1].restored_from, result.attempts[1].from_step) == ("peer", 3)
    assert [(c.step, c.attempt) for c in result.checkpoints] == [(1, 1), (3, 1), (6, 2)]


@pytest.mark.slow
def test_a_rescue_is_stored_though_no_attempt_follows(run):
    result = run({"steps": 6, "seed": 1, "faults": ["kill"], "fault_step": 4}, max_attempts=1)

    assert (result.saved_step, result.checkpoints[-1].rescued_from) == (3, "peer")


@pytest.mark.slow
def test_a_void_copy_is_never_committed_and_a_later_step_is_saved_in_its_place(run):
    checkpoint = {"every_steps": 4, "keep": 100}
    result = run({"steps": 16, "faults": [], "edit_step": 5, "seed": 1}, {"checkpoint": checkpoint})

    steps = [commit.step for commit in result.checkpoints]
    assert result.attempts[-1].outcome == "finished"
    assert 4 not in steps and {1, 8, 12, 16} <= {*steps}


@pytest.mark.slow
def test_no_rank_rescues_a_state_that_rank_0_knows_to_be_incomplete(run):
    result = run({"steps": 8, "seed": 1, "omits": True, "faults": ["kill"], "fault_step": 5})

    assert result.attempts[1].from_step == 1
    assert "reads a DataLoader without state.batches" in result.attempts[0].note


def test_a_buffer_is_made_in_a_python_without_memfd_create_and_is_not_inherited(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(buffers.create(), "rb") as file:
        assert buffers.NAME in os.readlink(buffers.path_of(file.fileno()))
        assert not os.get_inheritable(file.fileno())


def test_a_buffer_is_not_filled_again_while_a_restore_has_it_mapped():
    filler = buffers.Filler(fd := buffers.create())
    stamp, path = buffers.restamp(fd), buffers.path_of(fd)
    extents = filler.fill({"a": lambda stream: stream.write(b"weights"), "empty": lambda _: None})
    with buffers.opened(path, stamp) as buffer:
        views = buffers.views(buffer.fileno(), extents)

    assert {name: bytes(view) for name, view in views.items()} == {"a": b"weights", "empty": b""}
    assert buffers.restamp(fd) is None
    del views
    assert buffers.restamp(fd) not in (None, stamp)
    with buffers.opened(path, stamp) as stale, buffers.opened(os.devnull, stamp) as other:
        assert stale is None and other is None
