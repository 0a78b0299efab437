"""Runs that share a cluster, a node that cannot start a worker, and a cluster that is lost."""

import uuid
from contextlib import ExitStack

import psutil
import pytest

from tests.project import Project
from tests.ray_cluster import RayCluster, reservations
from tests.s3 import free_port
from tests.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.starts_ray]

LOOP = "def train(): loop()"
RARELY = {"every_steps": 1_000_000}


@pytest.fixture
def seat():
    return f"seat-{uuid.uuid4().hex[:6]}"


def test_runs_that_each_hold_part_of_a_group_take_turns(project, cluster, seat):
    """Both lose a worker with a node, and are left with two of the three that they need."""
    source = """
        def train():
            note(run=relight.context().run_id)
            if relight.context().attempt == 1:
                time.sleep(600)
            wait_for("finish")
    """
    project.job(source, workers=3, resources={"CPU": 0, seat: 1})
    ids, owners = [f"{project.run_id}-{n}" for n in range(2)], []
    for run_id in ids:
        large, small = cluster.add_node({seat: 2}), cluster.add_node({seat: 1})
        assert large.id and small.id
        owners.append(project.start("run", "job.yaml", "--run-id", run_id))
        until(lambda: len(project.notes(run=run_id)) == 3)  # noqa: B023

    for small in cluster.raylets[1::2]:
        small.crash()

    def waiting_for():
        return {(project.read(run_id).waiting_for or "").partition(" (")[0] for run_id in ids}

    [first] = until(lambda: {note["run"] for note in project.notes("run", attempt=2)}, "a turn")
    until(lambda: f"its turn on the cluster, after {first}" in waiting_for(), "the wait's cause")
    project.raise_flag("finish")
    assert [owner.wait(120) for owner in owners] == [0, 0]
    assert reservations(project.run_id) == []


def test_three_runs_that_race_for_four_seats_run_in_turn(project, cluster, seat):
    project.job("def train(): note(ran=True)", workers=3, resources={"CPU": 0, seat: 1})
    ids = [f"{project.run_id}-{n}" for n in range(3)]
    owners = [project.start("run", "job.yaml", "--run-id", run_id) for run_id in ids]
    until(lambda: all(reservations(run_id) == ["PENDING"] * 3 for run_id in ids), "all to wait")

    cluster.add_node({seat: 4})

    assert [owner.wait(200) for owner in owners] == [0, 0, 0]
    assert len(project.notes("ran")) == 9


def test_a_node_that_cannot_start_a_worker_is_left_out(project, cluster, seat):
    broken = {"RELIGHT_SCRATCH_DIR": "/dev/null/scratch"}
    good, first = cluster.add_node({seat: 1}), cluster.add_node({seat: 1}, env=broken)
    assert good.id and first.id
    workers = {"min": 1, "max": 3, "settle_s": 0}
    job = project.job(LOOP, workers=workers, resources={"CPU": 0, seat: 1}, checkpoint=RARELY)

    def is_left_out(node):
        return any(f"Node {node.id[:8]} is left out" in text for text in project.watcher.warnings)

    def add_nodes():
        project.until_training()
        assert is_left_out(first)
        second = cluster.add_node({seat: 1}, env=broken)
        until(lambda: is_left_out(second), "the new node to be tried")
        cluster.add_node({seat: 1})
        project.until_training(2)
        project.raise_flag("finish")

    run = project.run(job, add_nodes)

    assert [(a.workers, a.outcome) for a in run.attempts] == [(1, "resized"), (2, "finished")]
    assert "/dev/null/scratch" in project.watcher.warnings[0]


@pytest.fixture
def own_cluster(tmp_path, prefect_server):
    """A project whose head can be lost, and started again at the same address."""
    with ExitStack() as stack:
        port = free_port()

        def start_head():
            cluster = stack.enter_context(RayCluster(num_cpus=2, gcs_server_port=port))
            assert cluster.address
            return cluster

        cluster = start_head()
        project = stack.enter_context(Project(tmp_path, cluster.address, prefect_server.url))
        yield project, cluster, start_head


def kill(name, below):
    [process] = [p for p in psutil.Process(below).children(recursive=True) if p.name() == name]
    process.kill()


@pytest.mark.parametrize(
    ("victim", "cause"),
    [("gcs_server", "Ray's head at"), ("raylet", "the raylet on the controller's")],
)
def test_a_run_outlives_its_cluster(own_cluster, victim, cause):
    project, cluster, start_head = own_cluster
    project.job(LOOP, workers=2, checkpoint={"every_steps": 50})
    owner = project.start_run()
    project.until(lambda run: run.checkpoints)

    kill(victim, below=cluster.head._process.pid)

    run = project.until(lambda run: "to answer at" in (run.waiting_for or ""), "the wait for Ray")
    error = run.attempts[0].error
    assert (error.type, error.rank, error.node) == ("ClusterLost", None, None)
    assert error.message.startswith(cause)
    cluster.head.stop()
    start_head()
    project.until_training(2)
    project.raise_flag("finish")
    assert owner.wait(120) == 0
    assert [attempt.outcome for attempt in project.read().attempts] == ["failed", "finished"]
    assert project.steps(attempt=2)[0] > 50
    if victim == "gcs_server":  # the workers are still there, and can be asked to save
        project.assert_each_step_was_taken_once()


def test_a_cluster_that_stays_away_ends_the_run_with_the_true_cause(own_cluster):
    project, cluster, _ = own_cluster
    project.job(LOOP, failure={"start_timeout_s": 15})
    owner = project.start_run()
    project.until_training()

    cluster.head.stop()

    assert owner.wait(120) == 1
    run = project.read()
    assert (run.status, run.error.type) == ("ERRORED", "ClusterLost")
    assert f"no cluster could be joined at {project.cluster} within 15 s" in run.error.message


@pytest.mark.slow
def test_the_last_checkpoint_is_scored_though_ray_dies_meanwhile(tmp_path, prefect_server):
    source = """
        def train(): save(1)

        def score(checkpoint, config):
            note(scoring=True)
            wait_for("score")
            return {"error": 1}
    """
    with Project(tmp_path, "local", prefect_server.url) as project:
        project.job(source, evaluate={"entrypoint": "train.py:score"})
        owner = project.start_run()
        project.until(lambda run: "scored" in (run.waiting_for or "") and project.notes("scoring"))

        kill("gcs_server", below=owner.pid)

        project.until(lambda _: len(project.notes("scoring")) == 2)
        project.raise_flag("score")
        assert owner.wait(120) == 0
        assert project.read().checkpoints[-1].metrics == {"error": 1}


def test_an_embedded_ray_that_dies_is_started_again(tmp_path, prefect_server):
    with Project(tmp_path, "local", prefect_server.url) as project:
        project.job(LOOP, checkpoint=RARELY)
        owner = project.start_run()
        project.until_training()

        kill("gcs_server", below=owner.pid)

        project.until_training(2)
        project.raise_flag("finish")
        assert owner.wait(120) == 0
        assert project.read().attempts[0].error.type == "ClusterLost"
        project.assert_each_step_was_taken_once()
