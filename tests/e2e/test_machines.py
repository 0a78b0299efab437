"""Machines that come and go, on a cluster of several raylets."""

import signal
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

import relight
from relight.runtime.cluster.drain import drain
from tests.ray_cluster import RAY, reservations
from tests.waiting import is_alive, until

LOOP = "def train(): loop()"
RARELY = {"every_steps": 1_000_000}


@pytest.fixture
def spot(cluster):
    """Adds nodes with a resource that no other test's nodes have."""

    class Spot:
        name = f"spot-{uuid.uuid4().hex[:6]}"
        demand = property(lambda self: {"CPU": 0, self.name: 1})

        def add(self, count, **options):
            nodes = [cluster.add_node({self.name: 1}, **options) for _ in range(count)]
            assert all(node.id for node in nodes)
            return nodes

    return Spot()


def sizes(run):
    return [(attempt.workers, attempt.outcome) for attempt in run.attempts]


def node_of(project, rank, attempt, nodes):
    project.until_training(attempt, steps=1, rank=rank)
    node_id = project.notes("step", rank=rank, attempt=attempt)[0]["node"]
    return next(node for node in nodes if node.id == node_id)


def assert_no_step_was_repeated(project, run):
    project.assert_each_step_was_taken_once()
    for attempt in run.attempts[:-1]:
        last = {project.steps(rank=r, attempt=attempt.number)[-1] for r in range(attempt.workers)}
        assert last == {run.attempts[attempt.number].from_step}


@pytest.mark.slow
def test_every_kind_of_notice_costs_no_step_and_no_failure(project, spot, cluster):
    nodes = spot.add(4)
    job = project.job(
        LOOP,
        workers={"min": 1, "max": 4},
        resources=spot.demand,
        checkpoint=RARELY,
        failure={"max_failures": 0},
    )

    def evict_one_by_one():
        project.until_training(1)
        project.cli(
            "drain", "--node", node_of(project, 0, 1, nodes).id[:12], "--cluster", cluster.address
        )
        project.until_training(2)
        subprocess.run(
            [
                *(RAY, "drain-node", "--address", cluster.address),
                *("--node-id", node_of(project, 1, 2, nodes).id, "--reason-message", "spot"),
                *("--reason", "DRAIN_NODE_REASON_PREEMPTION", "--deadline-remaining-seconds", "60"),
            ],
            check=True,
        )
        project.until_training(3)
        node_of(project, 0, 3, nodes).process.send_signal(signal.SIGTERM)
        project.until_training(4)
        project.raise_flag("finish")

    run = project.run(job, evict_one_by_one)

    assert sizes(run) == [(4, "preempted"), (3, "preempted"), (2, "preempted"), (1, "finished")]
    assert_no_step_was_repeated(project, run)
    assert all("nothing lost" in attempt.note for attempt in run.attempts[:-1])
    assert reservations(run.run_id) == []


@pytest.mark.plain
def test_a_clouds_notice_stops_the_ranks_with_a_save_and_has_a_budget_of_its_own(project):
    class Gcp(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(b"TRUE" if project.steps() else b"FALSE")

    with ThreadingHTTPServer(("127.0.0.1", 0), Gcp) as cloud:
        threading.Thread(target=cloud.serve_forever, daemon=True).start()
        watch = {"notices": "gcp", "notices_url": f"http://127.0.0.1:{cloud.server_port}"}
        budgets = {"max_preemptions": 0}
        run = project.run(project.job(LOOP, workers=2, checkpoint=RARELY, failure=budgets, **watch))
        cloud.shutdown()

    assert (run.status, sizes(run)) == ("ERRORED", [(2, "preempted")])
    assert "(gcp)" in run.attempts[0].note and "max_preemptions" in run.error.message
    assert run.checkpoints[-1].step == project.steps(rank=0)[-1] == project.steps(rank=1)[-1]


@pytest.mark.slow
def test_two_notices_close_together_then_the_hosts_come_back(project, spot, tmp_path):
    nodes = [spot.add(1, env={"RELIGHT_NOTICE_DIR": str(tmp_path)})[0], *spot.add(2)]
    job = project.job(
        LOOP,
        workers={"min": 1, "max": 3, "settle_s": 8},
        resources=spot.demand,
        checkpoint=RARELY,
        failure={"max_failures": 0},
    )

    def evict_and_return():
        project.until_training(1)
        project.env["RELIGHT_NOTICE_DIR"] = str(tmp_path)
        project.cli("drain")  # on the first node's machine
        drain(nodes[1].id)
        run = project.until(lambda run: run.attempts[-1].workers == 1)
        project.until_training(len(run.attempts))
        until(lambda: reservations(run.run_id) == ["CREATED", "PENDING", "PENDING"], "requests")
        for node in nodes[:2]:
            node.crash()
        spot.add(2, env={"RELIGHT_NOTICE_DIR": str(tmp_path)})  # the old notice is still there
        project.until_training(len(run.attempts) + 1)
        project.raise_flag("finish")

    run = project.run(job, evict_and_return)

    assert sizes(run)[-2:] == [(1, "resized"), (3, "finished")]
    assert {attempt.outcome for attempt in run.attempts[:-2]} == {"preempted"}
    assert_no_step_was_repeated(project, run)
    assert reservations(run.run_id) == []


@pytest.mark.slow
def test_a_node_that_dies_is_a_preemption_if_it_warned_and_else_a_failure(project, spot):
    nodes = spot.add(3)
    job = project.job(
        """
        import torch, torch.distributed as dist

        def train():
            def step(number):
                dist.all_reduce(torch.ones(1))
                if on(rank=1) and number == 8:
                    note(stuck=True)
                    time.sleep(600)

            loop(step)
        """,
        workers={"min": 2, "max": 3},
        resources=spot.demand,
        backend="gloo",
        checkpoint={"every_steps": 5},
        failure={"max_failures": 1},
    )

    def lose_two_nodes():
        until(lambda: project.notes("stuck"))
        project.until(lambda run: run.checkpoints)
        drain((warned := node_of(project, 1, 1, nodes)).id)
        until(lambda: any("Notice for node" in text for text in project.watcher.said))
        warned.crash()
        project.until_training(2)
        node_of(project, 1, 2, nodes).crash()
        project.until(lambda run: spot.name in (run.waiting_for or ""), "the wait to be named")
        spot.add(1)
        project.until_training(3)
        project.raise_flag("finish")

    run = project.run(job, lose_two_nodes)

    assert sizes(run) == [(3, "preempted"), (2, "failed"), (2, "finished")]
    assert run.attempts[1].from_step == 5
    assert "are lost" in run.attempts[0].note
    assert (run.attempts[1].error.type, run.attempts[1].error.rank) == ("WorkerLost", 1)


@pytest.mark.slow
def test_spares_take_the_ranks_of_a_lost_node_and_of_a_warned_one(project, spot):
    nodes = spot.add(4)
    job = project.job(
        """
        import psutil, torch

        def train():
            [worker] = (p for p in psutil.Process().parents() if "WorkerActor" in p.name())
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
            optimizer = torch.optim.AdamW(model.parameters())
            state = relight.State(model=model, optimizer=optimizer)
            for step in state.steps(10**6):
                if step == 11 and on(1):
                    note(awaits_the_crash=True)
                    wait_for("never")
                optimizer.zero_grad()
                model(torch.randn(2, 4)).sum().backward()
                optimizer.step()
                note(step=step, worker=worker.pid)
                time.sleep(0.02)
                if step == 1:
                    state.save()
        """,
        workers={"min": 2, "spares": 2},
        resources=spot.demand,
        backend="gloo",
    )
    warm = set()

    def workers():
        family = (p for node in nodes for p in psutil.Process(node.process.pid).children(True))
        return {p.pid for p in family if is_alive(p.pid) and "WorkerActor" in p.name()}

    def lose_two_nodes():
        project.until_training(1, steps=10)
        until(lambda: project.notes("awaits_the_crash"), "rank 1 to begin a step")
        warm.update(until(lambda: len(found := workers()) == 4 and found, "the spares"))
        node_of(project, 1, 1, nodes).crash()
        project.until_training(2)
        until(lambda: reservations(project.run_id).count("PENDING") == 1, "a request for a node")
        drain(node_of(project, 0, 2, nodes).id)
        project.until_training(3)
        relight.cancel(project.storage, project.run_id)

    run = project.run(job, lose_two_nodes)

    assert sizes(run) == [(2, "failed"), (2, "preempted"), (2, "cancelled")]
    assert run.attempts[1].restored_from == "peer"
    assert {note["worker"] for note in project.notes("worker")} == warm
    assert run.attempts[1].from_step == project.steps(rank=0, attempt=1)[-1]
    assert reservations(run.run_id) == []


def test_a_group_grows_onto_a_new_node_while_it_still_asks_for_more(project, spot):
    spot.add(1)
    workers = {"min": 1, "max": 3, "settle_s": 2}
    job = project.job(LOOP, workers=workers, resources=spot.demand, checkpoint=RARELY)

    def until_it_holds(*states):
        until(lambda: reservations(project.run_id) == [*states], f"the reservations {states}")

    def add_a_node():
        project.until_training(1)
        until_it_holds("CREATED", "PENDING", "PENDING")
        spot.add(1)
        project.until_training(2)
        until_it_holds("CREATED", "CREATED", "PENDING")
        project.raise_flag("finish")

    run = project.run(job, add_a_node)

    assert sizes(run) == [(1, "resized"), (2, "finished")]
    assert_no_step_was_repeated(project, run)


@pytest.mark.slow
def test_a_node_that_keeps_failing_is_avoided(project, spot):
    good, bad = spot.add(2)
    job = project.job(
        """
        def train(config):
            if relight.context().node_id == config["bad"]:
                die()
        """,
        config={"bad": bad.id},
        workers={"min": 1, "max": 2},
        resources=spot.demand,
    )
    run = project.run(job)

    assert sizes(run) == [(2, "failed"), (2, "failed"), (1, "finished")]
    assert run.attempts[-1].nodes == (good.id,)


@pytest.mark.slow
def test_each_rank_gets_its_own_gpu_and_sees_its_neighbours(project, spot, cluster):
    assert cluster.add_node({spot.name: 2}, options=["--num-gpus=2"]).id
    job = project.job(
        """
        def train():
            note(device=relight.context().device_name, visible=os.environ["CUDA_VISIBLE_DEVICES"])
        """,
        workers=2,
        resources={"GPU": 1, **spot.demand},
    )
    project.run(job)

    notes = sorted(project.notes("device"), key=lambda note: note["rank"])
    assert [note["device"] for note in notes] == ["cuda:0", "cuda:1"]
    assert notes[0]["visible"] == notes[1]["visible"] in ("0,1", "1,0")


def test_a_resource_that_no_node_has_is_named(project):
    job = project.job(LOOP, resources={"TPU": 1}, failure={"start_timeout_s": 2})
    requests = []
    run = project.run(job, lambda: requests.extend(until(lambda: reservations(project.run_id))))

    assert (run.status, run.attempts, requests) == ("ERRORED", (), ["PENDING"])
    assert "TPU" in run.error.message
    assert any("TPU" in wait for wait in project.watcher.waits)
    assert reservations(run.run_id) == []


@pytest.mark.plain
def test_a_hang_is_a_stall_that_names_the_odd_rank(project):
    job = project.job(
        """
        import torch, torch.distributed as dist

        if on(rank=1, attempt=1):
            time.sleep(600)  # at start-up

        def sleeps_for_ever():
            time.sleep(600)

        def train():
            relight.heartbeat()
            if on(rank=1, attempt=2):
                sleeps_for_ever()
            if on(rank=0, attempt=3):
                os.kill(os.getpid(), signal.SIGSTOP)
            dist.all_reduce(torch.ones(1))
        """,
        workers=2,
        backend="gloo",
        failure={"stall_timeout_s": 2, "max_failures_without_progress": 3},
    )
    run = project.run(job)

    errors = [attempt.error for attempt in run.attempts[:3]]
    assert [(error.type, error.rank) for error in errors] == [("Stalled", r) for r in (1, 1, 0)]
    assert all("rank 0" in e.traceback and "rank 1" in e.traceback for e in errors)
    assert "sleeps_for_ever" in errors[1].traceback and "all_reduce" in errors[1].traceback
    assert "stopped by a signal" in errors[2].message
    assert any("retries after 2 s" in wait for wait in project.watcher.waits)
    assert run.status == "FINISHED"


@pytest.mark.slow
@pytest.mark.plain
def test_a_slow_rank_and_the_stacks_show_while_the_run_goes_on(project):
    job = project.job(
        """
        import torch, torch.distributed as dist

        def train():
            def slow_step(step):
                time.sleep(0.1 * relight.context().rank)
                dist.all_reduce(torch.ones(1))
            loop(slow_step)
        """,
        workers=2,
        backend="gloo",
    )

    def look():
        project.until(lambda run: run.slow_rank == 1)
        assert "rank 1" in project.cli("show", project.run_id)
        stacks = project.cli("stacks", project.run_id)
        assert "rank 0" in stacks and "rank 1" in stacks and "in loop" in stacks
        project.cli("cancel", project.run_id)

    assert project.run(job, look).status == "ABORTED"


def test_a_killed_worker_is_started_again_in_its_place(project):
    job = project.job(
        """
        import psutil

        def train():
            if on(rank=1):
                worker = psutil.Process().parent().parent().parent()
                note(worker=worker.name())
                worker.kill()
            if relight.context().attempt == 1:
                time.sleep(600)
        """,
        workers={"min": 1, "max": 2},
    )
    run = project.run(job)

    [note] = project.notes("worker")
    assert "WorkerActor" in note["worker"]
    assert sizes(run) == [(2, "failed"), (2, "finished")]
    until(lambda: not is_alive(note["pid"]), "the orphaned trainer to die")


@pytest.mark.slow
def test_a_worker_that_ray_kills_for_memory_is_told_as_that_and_ray_keeps_quiet(project, spot):
    spot.add(1, env={"RAY_memory_usage_threshold": "0.001"})
    project.job(LOOP, resources=spot.demand, failure={"max_failures": 0, "start_timeout_s": 60})

    output = project.cli("run", "job.yaml", code=1)

    assert "was killed by Ray, as its node ran low on memory" in output
    assert "(raylet)" not in output
