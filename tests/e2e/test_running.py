"""A run's life as a user sees it: the embedded servers, the terminal, signals and resuming."""

import json
import os
import signal
import sys
from contextlib import suppress
from itertools import chain
from pathlib import Path

import psutil
import pytest

from tests.project import Project
from tests.ray_cluster import reservations
from tests.waiting import is_alive, until

LOOP = "def train(): loop()"


@pytest.fixture
def alone(tmp_path):
    """A project with no cluster and no server."""
    with Project(tmp_path, "local", None) as project:
        yield project


def family_of(process):
    return psutil.Process(process.pid).children(recursive=True)


def commands_and_sockets(processes):
    """Of those that are still there: a template that has warmed up replaces the spare trainer."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield process.cmdline(), process.net_connections()


@pytest.mark.starts_ray
def test_embedded_servers_keep_to_loopback_and_ctrl_c_leaves_nothing(alone):
    alone.job(LOOP, workers=2, backend="gloo")
    owner = alone.start_run()
    alone.until_training()

    family = family_of(owner)
    commands, sockets = zip(
        *commands_and_sockets([psutil.Process(owner.pid), *family]), strict=True
    )
    assert any("raylet" in word for word in chain(*commands))
    assert not any("dashboard/dashboard.py" in word for word in chain(*commands))
    addresses = {address.ip for s in chain(*sockets) for address in (s.laddr, s.raddr) if address}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    folders = {Path(words[4]) for words in commands if "relight.runtime.embedded.service" in words}
    assert len(folders) == 2

    os.killpg(owner.pid, signal.SIGINT)

    assert owner.wait() == 130
    run = alone.read()
    assert (run.status, run.attempts[0].outcome) == ("ABORTED", "cancelled")
    assert run.checkpoints[-1].step == alone.steps(rank=0)[-1] == alone.steps(rank=1)[-1]
    assert not [process for process in family if is_alive(process.pid)]
    assert not [folder for folder in folders if folder.exists()]
    assert "Traceback" not in owner.output()


@pytest.mark.slow
@pytest.mark.starts_ray
def test_a_job_that_this_machine_can_never_hold_does_not_wait(alone, prefect_server):
    alone.env["PREFECT_API_URL"] = prefect_server.url
    alone.job(LOOP, resources={"spaceship": 1})

    output = alone.cli("run", "job.yaml", code=1)

    assert "This machine has no room for 1 worker: no node has any spaceship" in output


@pytest.mark.slow
@pytest.mark.starts_ray
def test_a_flow_that_raises_leaves_no_ray_and_the_next_run_works(alone):
    alone.job("def train(config): assert config['good']", failure={"max_failures": 0})
    (alone.folder / "twice.py").write_text(
        "import psutil, relight\n"
        "from relight.flows import train\n"
        "def job(good):\n"
        "    return relight.Job(entrypoint='train.py:train', backend='none',\n"
        "                       config={'good': good}, failure={'max_failures': 0})\n"
        "def rays():\n"
        "    return [p for p in psutil.Process().children(recursive=True) if 'ray' in p.name()]\n"
        "try:\n"
        "    train(job(False))\n"
        "except relight.RunNotFinished as error:\n"
        "    print('first', error.run.status, rays())\n"
        "print('second', train(job(True)).status, rays())\n"
    )
    output = alone.cli("twice.py", program=sys.executable)

    assert "first ERRORED []" in output
    assert "second FINISHED []" in output


@pytest.mark.slow
def test_a_killed_owner_takes_everything_along_and_resume_keeps_the_budgets(
    alone, cluster, prefect_server
):
    source = """
        def train():
            def fail_once(step):
                if step == 2 and relight.context().attempt != 2:
                    raise ValueError("trouble")
            loop(fail_once)
    """
    failure = {"max_failures": 1}
    alone.job(source, lease_s=2, checkpoint={"every_steps": 1000}, failure=failure)
    owner = alone.start_run()
    alone.until_training(attempt=2)
    alone.env["PREFECT_API_URL"] = prefect_server.url
    refusal = alone.cli("resume", alone.run_id, "--cluster", cluster.address, code=2)
    assert f"process {owner.pid}" in refusal
    family = family_of(owner)

    owner.kill()

    until(lambda: not any(is_alive(process.pid) for process in family), "the family to die")
    alone.until(lambda run: run.status == "CRASHED")
    alone.cli("resume", alone.run_id, "--cluster", cluster.address, code=1)
    run = alone.read()
    assert [attempt.outcome for attempt in run.attempts] == ["failed", "lost", "failed"]
    assert [attempt.job_version for attempt in run.attempts] == [1, 1, 2]


def test_output_env_secrets_and_code_reach_the_right_places(project, prefect_server):
    (project.folder / "helper.py").write_text("VALUE = 'from a neighbour'")
    (project.folder / ".gitignore").write_text("*.bin\n")
    (project.folder / "big.bin").write_text("ignored")
    project.env["TOKEN"] = "hunter2-hunter2"
    project.job(
        """
        import helper

        def train():
            context = relight.context()
            print(helper.VALUE, sorted(os.listdir()), os.environ["MODE"], "[bold]é[/]")
            print("token", os.environ["TOKEN"], len(os.environ["TOKEN"]), file=sys.stderr)
            print(*(os.environ[n] for n in ("RANK", "LOCAL_RANK", "WORLD_SIZE")), end="")
            note(folder=os.getcwd())
            save(3, {"same": "x", f"rank-{context.rank}": 1}, sharded=True, metrics={"n": 1})
        """,
        workers=2,
        env={"MODE": "fast"},
        secrets=["TOKEN"],
    )
    output = project.cli("run", "job.yaml", "--run-id", project.run_id)

    files = "['.gitignore', 'helper.py', 'job.yaml', 'train.py']"
    lines = [line.replace("'__pycache__', ", "") for line in project.lines(rank=1)]
    assert lines == [f"from a neighbour {files} fast [bold]é[/]", "token *** 15", "1 1 2"]
    assert "[rank 0] token *** 15" in output
    assert not Path(project.notes("folder")[0]["folder"]).exists()
    stored = [path.read_bytes() for path in Path(project.storage).rglob("*") if path.is_file()]
    assert not any(b"hunter2" in data for data in stored)
    assert "hunter2" not in json.dumps(prefect_server.flow_runs(project.run_id))
    [checkpoint] = project.read().checkpoints
    assert sorted(os.listdir(checkpoint.url)) == ["rank-0", "rank-1", "same"]

    again = project.run(project.job("def train(): pass"))
    assert (len(again.attempts), again.job_version) == (2, 2)
    assert len(project.run(project.job("def train(): pass")).attempts) == 2
    assert "FINISHED, and its job is unchanged" in project.watcher.said[-1]
    assert reservations(project.run_id) == []


@pytest.mark.plain
def test_a_torchrun_script_runs_unchanged(project):
    (project.folder / "script.py").write_text(
        "import os, signal, sys, weakref, torch, torch.distributed as dist\n"
        "if __name__ == '__main__':\n"
        "    dist.init_process_group('gloo')\n"
        "    dist.all_reduce(total := torch.ones(1))\n"
        "    restarts = os.environ['TORCHELASTIC_RESTART_COUNT']\n"
        "    print(restarts, int(total), sys.argv[1:])\n"
        "    dist.barrier()\n"
        "    if restarts == '0' and dist.get_rank() == 1:\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n"
        "    group = weakref.ref(dist.group.WORLD)\n"
        "    dist.destroy_process_group()\n"
        "    sys.exit(0 if group() else 'freeing the group can deadlock')\n"
    )
    flags = ["--workers", 2, "--cluster", project.cluster, "--run-id", project.run_id]
    flags += ["--set", "failure.max_failures=1"]
    project.cli("run", "script.py", *flags, "--", "--epochs", 3, "a b")

    assert [attempt.outcome for attempt in project.read().attempts] == ["failed", "finished"]
    assert project.lines(rank=1) == [f"{n} 2 ['--epochs', '3', 'a b']" for n in (0, 1)]


@pytest.mark.slow
def test_libraries_that_the_code_imported_are_ready_for_the_next_trainer(project):
    job = project.job("""
        preloaded = "sklearn.linear_model" in sys.modules
        import psutil, sklearn.linear_model

        def train():
            note(preloaded=preloaded)
            relight.report({}, step=1)
            if on(0):
                template = psutil.Process().parent().parent()
                # The warm template, its reaper, and a waiting trainer with its own reaper.
                while not any(len(c.children(recursive=True)) == 3 for c in template.children()):
                    time.sleep(0.05)
                die()
    """)
    project.run(job)

    assert [note["preloaded"] for note in project.notes("preloaded")] == [False, True]
