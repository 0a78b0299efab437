"""Ray Data: split evenly, and gone at once when its attempt ends."""

import pytest
import ray
from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator as autoscaling

import relight
from tests.waiting import until

DATA = """
import time
import ray.data

def double(batch):
    if batch["id"].min() >= POISON:
        raise KeyError("a bad row")
    time.sleep(PAUSE_S)
    return {"id": batch["id"] * 2}

def load():
    return ray.data.range(ROWS, override_num_blocks=BLOCKS).map_batches(double)
"""


def write_data(project, rows, blocks, pause_s=0, poison=10**9):
    settings = f"ROWS, BLOCKS, PAUSE_S, POISON = {rows}, {blocks}, {pause_s}, {poison}\n"
    (project.folder / "data.py").write_text(settings + DATA)
    return {"train": "data.py:load"}


@pytest.fixture
def requests(cluster):
    """Who asks the autoscaler for resources at this moment."""
    coordinator = autoscaling.get_or_create_autoscaling_coordinator()
    return lambda: ray.get(coordinator.__ray_call__.remote(lambda self: set(self._ongoing_reqs)))


def test_each_epoch_is_split_evenly_over_the_ranks(project, requests):
    job = project.job(
        """
        def train():
            for epoch in range(3):
                batches = relight.dataset("train").iter_batches(batch_size=16)
                note(epoch=epoch, ids=[int(i) for batch in batches for i in batch["id"]])
        """,
        workers=2,
        datasets=write_data(project, rows=100, blocks=4),
    )
    assert project.run(job).status == "FINISHED"

    for epoch in range(3):
        first, second = (note["ids"] for note in project.notes(epoch=epoch))
        assert len(first) == len(second)
        assert sorted(first + second) == list(range(0, 200, 2))
    assert requests() == set()


@pytest.mark.slow
def test_every_attempts_request_is_withdrawn_after_failures_and_a_cancel(project, requests):
    job = project.job(
        """
        def train():
            for step, _ in enumerate(relight.dataset("train").iter_batches(batch_size=10), 1):
                note(step=step)
                relight.should_save(step)
                if flag(f"kill-{relight.context().attempt}"):
                    die()
        """,
        datasets=write_data(project, rows=20_000, blocks=2_000, pause_s=0.3),
        failure={"max_failures_without_progress": 3},
    )
    seen = []

    def fail_three_times_then_cancel():
        for attempt in range(1, 5):
            project.until_training(attempt, steps=1)
            ours = until(requests, "the attempt's request")
            assert len(ours) == 1 and ours not in seen
            seen.append(ours)
            project.raise_flag(f"kill-{attempt}" if attempt < 4 else "nothing")
        relight.cancel(project.storage, project.run_id)

    run = project.run(job, fail_three_times_then_cancel)

    assert [attempt.outcome for attempt in run.attempts] == ["failed"] * 3 + ["cancelled"]
    assert requests() == set()


def test_an_error_in_the_pipeline_is_the_users(project, requests):
    job = project.job(
        """
        def train():
            list(relight.dataset("train").iter_batches())
        """,
        datasets=write_data(project, rows=100, blocks=4, poison=50),
        failure={"fatal": ["KeyError"]},
    )
    run = project.run(job)

    assert (run.status, len(run.attempts), run.error.type) == ("ERRORED", 1, "KeyError")
    assert "a bad row" in run.error.message
    assert "in double" in run.error.traceback
    assert requests() == set()
