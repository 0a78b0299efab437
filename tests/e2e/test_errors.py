"""Errors and endings, against real Ray processes."""

import pytest

from relight.flows import train
from relight.run.model import RunNotFinished
from tests.ray_cluster import reservations
from tests.waiting import is_alive, until

NO_RETRY = {"max_failures": 0}


@pytest.mark.plain
def test_the_error_that_broke_the_collective_is_the_cause(project):
    job = project.job(
        """
        import torch, torch.distributed as dist

        def train():
            dist.all_reduce(torch.ones(1))
            if on(rank=1):
                raise ValueError("bad batch")
            if on(rank=1, attempt=2):
                dist.destroy_process_group()  # so rank 0's error comes first
                time.sleep(0.5)
                raise KeyError("late")
            dist.all_reduce(torch.ones(1))
        """,
        workers=2,
        backend="gloo",
        failure={"max_failures": 1},
    )
    run = project.run(job)

    first, second = run.attempts
    assert (first.error.type, first.error.message, first.error.rank) == (
        "ValueError",
        "bad batch",
        1,
    )
    assert 'raise ValueError("bad batch")' in first.error.traceback
    assert "relight/runtime/worker" not in first.error.traceback
    assert (run.status, run.error.type, run.error.rank) == ("ERRORED", "KeyError", 1)
    assert [(error.rank, error.kind) for error in second.consequences] == [(0, "collective")]


@pytest.mark.plain
def test_an_exception_that_cannot_be_pickled_arrives_whole(project):
    job = project.job(
        """
        import threading

        class Odd(ArithmeticError):
            def __init__(self, a, b):
                super().__init__(f"{a} and {b}")
                self.lock = threading.Lock()

        def train():
            raise Odd("this", "that")
        """,
        failure={"fatal": ["ArithmeticError"]},
    )
    with pytest.raises(RunNotFinished, match=r"ERRORED.*Odd on rank 0: this and that") as raised:
        train(job)

    [attempt] = raised.value.run.attempts
    assert 'raise Odd("this", "that")' in attempt.error.traceback
    assert "ray" not in attempt.error.traceback.lower()


@pytest.mark.plain
def test_a_metric_that_is_not_json_is_not_forgiven_by_progress(project):
    job = project.job("""
        import numpy

        def train():
            step = resumed() + 1
            save(step)
            try:
                relight.report({"odd": [..., {1}, numpy.ones(3)][step - 1]}, step=step)
            except Exception:
                pass
    """)
    run = project.run(job)

    assert (run.status, run.error.type) == ("ERRORED", "ControllerError")
    assert [attempt.progressed for attempt in run.attempts] == [True] * 3
    for attempt, kind in zip(run.attempts, ["ellipsis", "set", "ndarray"], strict=True):
        assert f"'odd' is of type {kind}" in attempt.error.message
        assert "relight.report(" in attempt.error.traceback


CALLBACKS = """
    def train(config):
        relight.report({"loss": 1.0}, step=1)
        save(1)
        if config.get("fail"):
            raise ValueError("the real cause")
        if config.get("linger"):
            time.sleep(600)

    def record(event):
        with open(SHARED / "events", "a") as events:
            print(event.kind, event.attempt, event.step, file=events)
        if flag(event.kind):
            raise RuntimeError("callback trouble")
"""


@pytest.mark.plain
def test_callbacks_hear_each_event_in_order(project):
    run = project.run(project.job(CALLBACKS, callbacks=["train.py:record"]))

    assert run.status == "FINISHED"
    assert (project.shared / "events").read_text().splitlines() == [
        "run_started 0 None",
        "attempt_started 1 0",
        "report 1 1",
        "checkpoint 1 1",
        "attempt_ended 1 None",
        "run_ended 1 None",
    ]


@pytest.mark.parametrize("kind", ["report", "run_ended"])
@pytest.mark.plain
def test_a_callback_that_raises_is_a_controller_error(project, kind):
    project.raise_flag(kind)
    config = {"linger": kind == "report"}
    job = project.job(CALLBACKS, callbacks=["train.py:record"], config=config, failure=NO_RETRY)
    run = project.run(job)

    assert (run.status, run.error.type) == ("ERRORED", "ControllerError")
    assert f"train.py:record raised RuntimeError on {kind}" in run.error.message
    assert project.read().status == "ERRORED"


@pytest.mark.plain
def test_a_callback_that_raises_after_another_error_is_only_logged(project):
    project.raise_flag("attempt_ended")
    config = {"fail": True}
    job = project.job(CALLBACKS, callbacks=["train.py:record"], config=config, failure=NO_RETRY)
    run = project.run(job)

    assert (run.status, run.error.message) == ("ERRORED", "the real cause")
    assert "callback trouble" in project.watcher.warnings[0]


@pytest.mark.plain
def test_each_way_of_saving_wrongly_is_a_controller_error(project):
    job = project.job(
        """
        def train():
            rank, attempt = relight.context().rank, relight.context().attempt
            if attempt == 1:
                relight.save(f"file:///data/of-rank-{rank}", step=1)
            elif attempt == 2:
                save(1, {"weights": rank}, sharded=True)
            elif attempt == 3 and rank == 0:
                save(1, sharded=True)
            elif attempt == 4 and rank == 1:
                save(1)
        """,
        workers=2,
        failure={"max_failures_without_progress": 3},
    )
    run = project.run(job)

    assert (run.status, run.checkpoints) == ("ERRORED", ())
    assert {attempt.error.type for attempt in run.attempts} == {"ControllerError"}
    urls, contents, shard, whole = (attempt.error.message for attempt in run.attempts)
    assert "rank 0: file:///data/of-rank-0, rank 1: file:///data/of-rank-1" in urls
    assert "ranks 0 and 1 saved different contents as 'weights'" in contents
    assert "rank 1 never saved its shard of step 1" in shard
    assert "rank 1 saved a whole checkpoint" in whole


def test_an_exit_a_segfault_and_a_kill_are_named_and_retried(project):
    job = project.job(
        """
        import ctypes

        def train():
            os.environ["LEAK"] = os.environ.get("LEAK", "") + "x"
            note(leak=os.environ["LEAK"])
            if on(1, attempt=1):
                sys.exit(3)
            if on(1, attempt=2):
                ctypes.string_at(0)
            if on(1, attempt=3):
                die()
        """,
        workers=2,
        failure={"max_failures_without_progress": 3},
    )
    run = project.run(job)

    assert [attempt.outcome for attempt in run.attempts] == ["failed"] * 3 + ["finished"]
    for attempt, cause in zip(run.attempts, ["code 3", "SIGSEGV", "SIGKILL"], strict=False):
        assert attempt.error.rank == 1
        assert cause in attempt.error.message
    assert "string_at" in run.attempts[1].error.traceback
    assert {note["leak"] for note in project.notes("leak")} == {"x"}


@pytest.mark.slow
@pytest.mark.plain
def test_a_rank_may_return_long_before_the_others(project):
    job = project.job(
        """
        import torch.distributed as dist

        def train():
            if relight.context().rank == 0:
                relight.report({"loss": 0.5}, step=1)
                note(returning=True)
            else:
                wait_for("go")
                dist.distributed_c10d._get_default_store().set("the store", "outlives rank 0")
        """,
        workers=2,
        backend="gloo",
    )

    def let_rank_1_go():
        [note] = until(lambda: project.notes("returning"))
        until(lambda: not is_alive(note["pid"]))
        assert project.read().status == "RUNNING"
        project.raise_flag("go")

    run = project.run(job, let_rank_1_go)

    assert (run.status, len(run.attempts), run.metrics) == ("FINISHED", 1, {"loss": 0.5})


@pytest.mark.plain
def test_a_variable_that_an_empty_loop_left_unbound_is_explained(project):
    source = """
        def train():
            for step in relight.State().steps(2):
                loss = f"{1 / step}"
            if on(0):
                wait_for("stored")
                die()
            print(loss)
    """

    def let_it_die():
        project.until(lambda run: run.saved_step == 2)
        project.raise_flag("stored")

    run = project.run(project.job(source), meanwhile=let_it_die)
    assert [a.error.type for a in run.attempts] == ["TrainerKilled", "UnboundLocalError"]
    assert (run.status, run.saved_step) == ("ERRORED", 2)
    assert "Only an earlier step" in run.error.message and "is whole" in run.error.message


@pytest.mark.plain
def test_a_missing_import_is_not_retried(project):
    run = project.run(project.job("import no_such_module\ndef train(): pass", workers=2))

    [attempt] = run.attempts
    assert (run.status, attempt.error.type) == ("ERRORED", "ModuleNotFoundError")
    frames = [line for line in attempt.error.traceback.splitlines() if "File " in line]
    assert len(frames) == 1 and "train.py" in frames[0]


def test_nothing_that_a_trainer_started_survives_the_run(project):
    job = project.job(
        """
        import subprocess, torch

        def train():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            batches = iter(torch.utils.data.DataLoader(range(1000), num_workers=2))
            next(batches)
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            daemon = subprocess.getoutput("setsid sleep 600 >/dev/null 2>&1 & echo $!")
            note(pids=[os.getpid(), child.pid, int(daemon), *(w.pid for w in batches._workers)])
            wait_for("seen")
            if on(0):
                die()
        """,
        backend="gloo",
    )

    def see_them_alive():
        [note] = until(lambda: project.notes("pids"))
        assert all(map(is_alive, note["pids"]))
        project.raise_flag("seen")

    run = project.run(job, see_them_alive)

    pids = [pid for note in project.notes("pids") for pid in note["pids"]]
    assert (run.status, len(pids)) == ("FINISHED", 10)
    assert not any(map(is_alive, pids))
    assert reservations(run.run_id) == []


@pytest.mark.slow
def test_three_runs_with_one_name_do_not_meet(project):
    project.job(
        """
        import torch, torch.distributed as dist

        def train():
            note(run=relight.context().run_id, port=os.environ["MASTER_PORT"])
            wait_for("all are here")
            dist.all_reduce(torch.ones(1))
            save(1, {"id": relight.context().run_id})
        """,
        backend="gloo",
        name="twin",
    )
    processes = [project.start("run", "job.yaml") for _ in range(3)]
    notes = until(lambda: len(found := project.notes("run")) == 3 and found)
    project.raise_flag("all are here")

    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len({note["run"] for note in notes}) == len({note["port"] for note in notes}) == 3
    for note in notes:
        [checkpoint] = project.read(note["run"]).checkpoints
        with open(f"{checkpoint.url}/id") as file:
            assert file.read() == note["run"]


@pytest.mark.parametrize("then", ["pass", pytest.param("dist.barrier()", marks=pytest.mark.slow)])
@pytest.mark.plain
def test_a_state_that_one_rank_saves_alone_is_an_error_that_names_the_call(project, then):
    job = project.job(
        f"""
        def train():
            state, dist = relight.State(), sys.modules.get("torch.distributed")
            for step in state.steps(10**9):
                if relight.context().rank == 0:
                    state.save(last=True)
                    break
                {then}
        """,
        workers=2,
        backend="none" if then == "pass" else "gloo",
        failure={"max_failures": 0},
    )
    run = project.run(job)

    assert (run.status, run.error.type, run.checkpoints) == ("ERRORED", "ControllerError", ())
    assert "rank 0 called state.save at step 1, and rank 1 did not" in run.error.message
