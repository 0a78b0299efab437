"""Runs that meet damaged checkpoints, bad days on S3, and a second owner."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

import relight
from tests.disks import full, small_disk
from tests.ray_cluster import reservations
from tests.s3 import FaultProxy, moto_server, role_server
from tests.waiting import is_alive, until

UPLOAD_TIMEOUT_S = 3
LOOP = "def train(): loop()"
THREE_SAVES = """
    def train():
        start = resumed()
        note(start=start)
        for step in range(start + 1, 4):
            save(step, {"step": step, "weights": "abcd"})
        raise ValueError("stop here")
"""


@pytest.fixture(scope="module")
def s3():
    with moto_server() as server:
        yield server


@pytest.fixture
def proxy(s3, project):
    with FaultProxy(s3) as proxy:
        project.storage, project.storage_options = f"{s3.new_bucket()}/runs", proxy.options
        yield proxy


@pytest.mark.plain
def test_damage_makes_the_run_fall_back_and_never_start_over(project):
    job = project.job(THREE_SAVES, failure={"max_failures": 0})
    first, second, third = (Path(c.url) for c in project.run(job).checkpoints)
    (third / "weights").write_text("ab")  # cut short
    (second / "weights").write_text("abXd")  # the same size, so only its hash tells

    run = project.run(job)

    assert [note["start"] for note in project.notes("start")] == [0, 1]
    assert all("weights" in warning for warning in project.watcher.warnings)
    assert ["step 3" in w for w in project.watcher.warnings] == [True, False]
    assert [checkpoint.step for checkpoint in run.checkpoints] == [1, 2, 3]
    assert relight.verify(project.storage, run.run_id) == []

    for checkpoint in run.checkpoints:
        Path(checkpoint.url, "step").rename(Path(checkpoint.url, "moved"))
    run = project.run(job)

    assert (run.status, len(project.notes("start"))) == ("ERRORED", 2)
    assert "Every checkpoint" in run.error.message

    (first / "moved").rename(first / "step")
    project.run(job, from_step=1)
    assert project.notes("start")[-1]["start"] == 1


@pytest.mark.plain
def test_half_a_save_is_never_listed_and_its_files_are_swept(project):
    job = project.job(
        """
        def train():
            note(start=resumed())
            if relight.context().attempt == 1:
                save(1, sharded=True)
                if on(0):
                    save(2, {"step": 2, "half": "x"}, sharded=True)
                    time.sleep(600)
                wait_for("half is up")
                die()
        """,
        workers=2,
    )

    def see_the_half():
        until(lambda: list(Path(project.storage).rglob("half")))
        project.raise_flag("half is up")

    run = project.run(job, see_the_half)

    assert [checkpoint.step for checkpoint in run.checkpoints] == [1]
    assert [note["start"] for note in project.notes("start", attempt=2)] == [1, 1]
    assert not list(Path(project.storage).rglob("half"))


@pytest.mark.slow
@pytest.mark.plain
def test_an_outage_of_20_s_costs_no_attempt(project, proxy):
    job = project.job(LOOP, checkpoint={"every_s": 1})
    so_far = []

    def answer_503_for_20_s():
        project.until(lambda run: run.checkpoints)
        with proxy.inject("503") as outage:
            until(lambda: outage.fired)
            ends_at = time.monotonic() + 20
            until(lambda: time.monotonic() > ends_at, "the outage to have lasted")
            fired, so_far[:] = outage.fired, project.steps()
            until(lambda: outage.fired > fired and project.steps() != so_far, "a step at its end")
        project.until(lambda run: run.checkpoints[-1].step > so_far[-1], "saving to catch up")
        project.raise_flag("finish")

    run = project.run(job, answer_503_for_20_s)

    assert [attempt.outcome for attempt in run.attempts] == ["finished"]
    assert relight.verify(project.storage, run.run_id, storage_options=proxy.options) == []


@pytest.mark.slow
@pytest.mark.plain
def test_a_disk_that_is_full_for_10_s_costs_no_attempt(project, tmp_path):
    with small_disk(tmp_path / "small") as disk:
        project.storage = str(disk / "runs")
        job = project.job(LOOP, checkpoint={"every_s": 0.5}, lease_s=5)

        def fill_the_disk():
            project.until(lambda run: run.checkpoints)
            with full(disk):
                ends_at = time.monotonic() + 10
                until(lambda: time.monotonic() > ends_at, "the disk to have been full")
                assert project.read().status == "RUNNING"
                step = project.steps()[-1]
            project.until(lambda run: run.checkpoints[-1].step > step, "saving to catch up")
            project.raise_flag("finish")

        run = project.run(job, fill_the_disk)

        assert [attempt.outcome for attempt in run.attempts] == ["finished"]
        assert any(f"the disk at {disk} is full" in line for line in project.lines())
        assert relight.verify(project.storage, run.run_id) == []


@pytest.mark.slow
def test_a_node_keeps_its_role_and_a_restore_waits_for_its_scratch_disk(
    project, proxy, cluster, tmp_path, monkeypatch
):
    source = """
        def train():
            note(key=os.environ.get("AWS_ACCESS_KEY_ID"), start=resumed())
            if on(0):
                save(1)
                wait_for("full")
                die()
    """
    project.storage_options = {}
    with small_disk(tmp_path / "small") as disk, role_server("role") as role:
        cluster.add_node({"own": 1}, env={**role, "RELIGHT_SCRATCH_DIR": str(disk)}).id  # noqa: B018
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        job = project.job(source, resources={"own": 1, "CPU": 0})

        def fill_the_disk():
            project.until(lambda run: run.checkpoints)
            with full(disk):
                project.raise_flag("full")
                until(lambda: any(f"the disk at {disk} is full" in x for x in project.lines()))

        with proxy.inject("403", method="PUT", path="/checkpoints/", key=proxy.upstream.key):
            run = project.run(job, fill_the_disk)

    assert [attempt.outcome for attempt in run.attempts] == ["failed", "finished"]
    assert [(note["key"], note["start"]) for note in project.notes("key")] == [(None, 0), (None, 1)]
    assert proxy.keys == {"role", proxy.upstream.key}


@pytest.mark.no_ray
def test_training_goes_on_while_s3_has_a_bad_day(project, proxy, s3, prefect_server):
    source = "def train(): loop(lambda step: on(0) and flag('die') and die())"
    job = project.job(source, workers=2, checkpoint={"every_s": 0.3})

    def have_a_bad_day():
        project.until(lambda run: run.checkpoints)
        with proxy.inject("503") as outage:
            until(lambda: outage.fired > 5)
            before = len(project.steps(rank=0))
            until(lambda: len(project.steps(rank=0)) > before + 100, "steps during the outage")
        lost = proxy.inject("lost_reply", method="PUT", path="/log/", times=2)
        until(lambda: lost.fired == 2)
        project.until(lambda run: run.checkpoints[-1].step > before + 100, "saving to catch up")
        project.raise_flag("die")
        project.until_training(attempt=2)
        project.raise_flag("finish")

    run = project.run(job, have_a_bad_day)

    assert [attempt.outcome for attempt in run.attempts] == ["failed", "finished"]
    assert project.steps(attempt=2, rank=1)[0] == run.attempts[1].from_step + 1 > 100
    assert relight.verify(project.storage, run.run_id, storage_options=proxy.options) == []
    bucket = project.storage.split("/")[2]
    keys = [entry["Key"] for entry in s3.client().list_objects_v2(Bucket=bucket)["Contents"]]
    stored = [s3.client().get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys]
    stored.append(json.dumps(prefect_server.flow_runs(run.run_id)).encode())
    assert not any(s3.secret.encode() in data or s3.key.encode() in data for data in stored)
    assert len([key for key in keys if "/log/" in key]) == run.log_length


def error_when_uploads_meet(kind, project, proxy):
    source = "def train(): loop(lambda step: note(began=step, at=time.monotonic()))"
    failure = {"max_failures": 0, "storage_timeout_s": UPLOAD_TIMEOUT_S}
    job = project.job(source, checkpoint={"every_steps": 5}, failure=failure)
    with proxy.inject(kind, method="PUT", path="/checkpoints/") as fault:
        run = project.run(job)

    assert fault.fired
    assert (run.status, run.error.type, run.checkpoints) == ("ERRORED", "StorageError", ())
    return run.error.message


@pytest.mark.plain
def test_uploads_that_are_denied_end_the_run(project, proxy):
    assert "access denied" in error_when_uploads_meet("403", project, proxy)


@pytest.mark.plain
def test_uploads_that_hang_hold_up_training_and_then_end_the_run(project, proxy):
    assert f"within {UPLOAD_TIMEOUT_S} s" in error_when_uploads_meet("hang", project, proxy)
    # Steps 5 and 10 fill both buffers. Giving up frees one, and from then on steps race the kill.
    began_at = {note["began"]: note["at"] for note in project.notes("began")}
    still_trying_at = began_at[5] + UPLOAD_TIMEOUT_S
    assert max(step for step, at in began_at.items() if at < still_trying_at) <= 15


@pytest.mark.plain
def test_a_checkpoint_that_cannot_be_read_is_not_taken_for_damaged(project, proxy):
    job = project.job(THREE_SAVES, failure={"max_failures": 0})
    before = project.run(job).checkpoints
    with proxy.inject("403", method="GET", path=r"/checkpoints/.*/weights") as fault:
        run = project.run(job)

    assert fault.fired
    assert (run.status, run.error.type) == ("ERRORED", "StorageError")
    assert (run.checkpoints, run.set_aside) == (before, ())


def test_an_owner_that_was_paused_adds_nothing_when_it_wakes(project, prefect_server):
    job = project.job(LOOP, lease_s=2, checkpoint={"every_steps": 5})
    first = project.start_run()
    project.until(lambda run: run.checkpoints)
    old_trainer = project.notes("step")[0]["pid"]
    first.send_signal(signal.SIGSTOP)

    def wake_the_first():
        project.until_training(attempt=2, steps=10)
        until(lambda: not is_alive(old_trainer), "the first owner's trainer to die")
        flow_run = prefect_server.flow_runs(project.run_id)[0]["id"]
        until(lambda: prefect_server.state(flow_run) == "CRASHED", "its flow run to be marked")
        first.send_signal(signal.SIGCONT)
        assert first.wait(60) == 3
        project.raise_flag("finish")

    run = project.run(job, wake_the_first)

    assert f"process {os.getpid()}" in first.output()
    assert [attempt.outcome for attempt in run.attempts] == ["lost", "finished"]
    assert (run.status, project.read().log_length) == ("FINISHED", run.log_length)
    assert relight.verify(project.storage, run.run_id) == []
    assert reservations(run.run_id) == []
