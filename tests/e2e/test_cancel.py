"""A cancel at each point of a run's life ends it ABORTED, with everything released."""

from itertools import pairwise

import pytest

import relight
from tests.ray_cluster import reservations
from tests.s3 import FaultProxy, moto_server
from tests.waiting import is_alive, until


def cancel_when(project, prefect_server, job, moment):
    def cancel():
        until(moment, "the moment to cancel")
        relight.cancel(project.storage, project.run_id, storage_options=project.storage_options)

    run = project.run(job, cancel)
    [flow_run] = prefect_server.flow_runs(run.run_id)
    assert (run.status, flow_run["state_type"]) == ("ABORTED", "CANCELLED")
    assert reservations(run.run_id) == []
    assert not any(is_alive(note["pid"]) for note in project.notes())
    return run


@pytest.mark.parametrize(
    ("waiting_for", "fields"),
    [
        ("room for", {"resources": {"TPU": 1}}),
        ("to start", {"backend": "gloo"}),
        ("back-off of 2", {"failure": {"max_failures_without_progress": 99}}),
    ],
)
def test_cancel_while_waiting(project, prefect_server, waiting_for, fields):
    job = project.job("def train(): raise ValueError", **fields)

    def is_waiting():
        return project.read() and any(waiting_for in wait for wait in project.watcher.waits[1:])

    cancel_when(project, prefect_server, job, is_waiting)


@pytest.mark.slow
def test_cancel_ends_a_stuck_collective_and_gives_up_a_hanging_upload(project, prefect_server):
    source = """
        import torch, torch.distributed as dist

        def train():
            relight.should_save(1)
            if on(rank=1):
                time.sleep(600)
            save(1)
            note(stuck=True)
            dist.all_reduce(torch.ones(1))
    """
    with moto_server() as s3, FaultProxy(s3) as proxy:
        project.storage, project.storage_options = s3.new_bucket(), proxy.options
        job = project.job(source, workers=2, backend="gloo")
        with proxy.inject("hang", method="PUT", path="/checkpoints/") as fault:
            run = cancel_when(project, prefect_server, job, lambda: fault.fired)

    assert project.notes("stuck")
    assert run.checkpoints == ()
    assert "no save was stored in time" in run.attempts[0].note


@pytest.mark.no_ray
def test_a_plain_flow_sees_a_cancel_in_prefect_and_resumes_from_that_step(project, prefect_server):
    job = project.job("def train(): loop()", workers=2, checkpoint={"every_steps": 1_000_000})

    def cancel_in_prefect():
        project.until_training()
        prefect_server.cancel(prefect_server.flow_runs(project.run_id)[0]["id"])

    cancelled = project.run(job, cancel_in_prefect)
    resumed = project.run(job, lambda: (project.until_training(2), project.raise_flag("finish")))

    assert (cancelled.status, resumed.status) == ("ABORTED", "FINISHED")
    project.assert_each_step_was_taken_once(rank=1)
    first = prefect_server.flow_runs(project.run_id)[0]
    assert first["state_type"] == "CANCELLED"
    tasks = until(lambda: len(found := prefect_server.tasks(first["id"])) == 8 and found)
    assert [task["name"] for task in tasks] == [
        "claim run",
        *(f"attempt 1: {name}" for name in ("start group", "supervise", "stop group", "decide")),
        *("clean up: workers", "clean up: storage", "finish run"),
    ]
    for before, after in pairwise(tasks):
        assert [edge["id"] for edge in after["task_inputs"]["wait_for"]] == [before["id"]]
