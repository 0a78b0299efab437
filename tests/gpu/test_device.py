"""Real workers and forked trainers on the GPU with `make test-gpu`, and otherwise on the CPU."""

import itertools
import json
import os
from pathlib import Path

import pytest

import relight
from relight.flows.policies.scaling import avoided_nodes
from relight.runtime.controller.reporter import Watcher
from tests import plain_cluster

pytestmark = pytest.mark.slow

ON_GPU = os.environ.get("RELIGHT_TEST_DEVICE") == "cuda"
PROGRAM = Path(__file__).with_name("program.py")


class Losses(Watcher):
    def __init__(self):
        self.by_step = {}

    def event(self, event):
        if event.kind == "report" and event.rank == 0:
            self.by_step[event.step] = event.metrics["loss"]


@pytest.fixture
def run(tmp_path, monkeypatch, pytestconfig, request):
    """Gives the run, what each rank has noted at its end, and rank 0's reports."""
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    if not ON_GPU:  # on a GPU, how the fork server starts is part of what is tested
        request.getfixturevalue("warm_workers")
    numbers = itertools.count()

    def run(function, workers=1, backend="auto", every_steps=1000, **config):
        (folder := tmp_path / f"run-{next(numbers)}").mkdir()
        job = relight.Job(
            entrypoint=f"{PROGRAM}:{function}",
            workers=workers,
            resources={"GPU": 1 / workers} if ON_GPU else {"CPU": 1},
            backend=backend,
            storage=str(folder / "runs"),
            checkpoint={"every_steps": every_steps},
            env={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
            config={**config, "folder": str(folder)},
        ).anchored(PROGRAM.parent)
        ended = plain_cluster.run(job, "run", max_attempts=3, watcher=(losses := Losses()))
        assert ended.attempts[-1].outcome == "finished", ended.attempts[-1].error
        notes = [json.loads(file.read_text()) for file in sorted(folder.glob("rank-*"))]
        return ended, notes, losses.by_step

    return run


def test_one_rank_resumes_bit_for_bit_from_an_overlapped_save_with_dropout_autocast_and_compile(
    run,
):
    settings = {"steps": 14, "compiler": "inductor" if ON_GPU else "aot_eager"}
    _, [unbroken], losses = run("train", faults=[], **settings)
    killed, [resumed], losses_since = run("train", every_steps=2, faults=[[8, 0]], **settings)

    assert killed.attempts[0].error.type == "TrainerKilled"
    assert killed.attempts[1].from_step >= 4, "only the first save is not overlapped"
    assert resumed["overlaps"] and ("nccl" in resumed["backends"]) == ON_GPU
    assert resumed["state"] == unbroken["state"]
    assert losses_since == losses and losses[14] == unbroken["loss"]


def test_two_ranks_on_one_device_rescue_each_other(run):
    _, unbroken, _ = run("train", workers=2, steps=8, faults=[])
    killed, rescued, _ = run("train", workers=2, steps=8, faults=[[3, 1], [6, 0]])

    assert [(a.from_step, a.restored_from) for a in killed.attempts[1:]] == [
        (2, "peer"),
        (5, "peer"),
    ]
    assert "nccl" not in rescued[0]["backends"]
    assert [rank["state"] for rank in rescued] == [rank["state"] for rank in unbroken]


def test_an_assert_in_the_last_kernel_fails_the_attempt_and_blames_no_node(run):
    ended, _, _ = run("index_out_of_range")

    for attempt in ended.attempts[:2]:
        assert ("device-side assert" if ON_GPU else "out of bounds") in attempt.error.message
    assert not avoided_nodes(ended, ended.attempts[1].ended_at)


def test_a_report_does_not_wait_for_the_device_which_is_the_default_with_no_backend(run):
    _, [noted], losses = run("report_behind_queued_work", backend="none")

    assert noted["is_busy"] == ON_GPU
    assert losses == {1: 2, 2: 2}
    assert noted["default"] == noted["own"]
