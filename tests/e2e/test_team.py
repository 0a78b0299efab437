"""Walking away from a run: detached, or submitted to a team's work pool with its code."""

import json
import os
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest

import relight
from relight.flows import recover
from tests.s3 import minio_server
from tests.waiting import until

DEPLOY = Path(__file__).parents[2] / "deploy"
LOOP = "def train(): loop()"
LINEAR = """
    import torch

    def train(config):
        torch.manual_seed(0)
        inputs = torch.randn(64, 4)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
        sampler, state = relight.Sampler(64, 8), relight.State(model=model, optimizer=optimizer)
        print(Path("words.txt").read_text())
        for step in state.steps(40):
            if step == 25 and config.get("waits"):
                note(waits=True)
                wait_for("go on")
            batch = inputs[sampler.indices(step)]
            loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            relight.report({"loss": loss}, step=step)
"""


@pytest.mark.no_ray
def test_a_detached_run_outlives_its_terminal_and_a_refusal_is_still_seen(project):
    project.job(LOOP)
    assert "no run 'absent'" in project.cli(
        "run", "job.yaml", "--detach", "--from", "absent", code=2
    )

    command = project.start("run", "job.yaml", "--detach")
    assert command.wait(120) == 0
    [project.run_id] = command.output().splitlines()
    project.until_training()
    assert os.getsid(project.read().owner.pid) != command.pid
    assert relight.cancel(project.storage, project.run_id).saved_step == project.steps()[-1]


@pytest.mark.plain
def test_a_resume_without_the_folder_uses_the_stored_code_and_keeps_its_files(project, tmp_path):
    source = """
        def train(config):
            note(words=Path("words.txt").read_text())
            Path("result.txt").write_text(str(config["n"]))
    """
    (project.folder / "words.txt").write_text("stored")
    first = project.run(project.job(source, config={"n": 1}))
    shutil.rmtree(project.folder)
    project.folder = tmp_path

    output = project.cli("resume", project.run_id, "--set", "config.n=2", "--cluster", "local")

    assert "uses its stored code" in output and "code has changed" not in output
    assert [note["words"] for note in project.notes("words")] == ["stored", "stored"]
    assert project.read().code.archive == first.code.archive
    fetched = relight.fetch(project.storage, project.run_id, tmp_path / "out", outputs=True)
    assert (fetched / "result.txt").read_text() == "2"


def register(project, server):
    """The shipped deployments, and no others."""
    for deployment in server.post("deployments/filter"):
        server.delete(f"deployments/{deployment['id']}")
    project.env |= {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_ADDRESS": project.cluster,
        "PREFECT_WORKER_QUERY_SECONDS": "1",
    }
    project.cli(program=DEPLOY / "register.sh")


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("RELIGHT_TEST_MINIO"), reason="needs RELIGHT_TEST_MINIO")
def test_a_teams_day(project, prefect_server, tmp_path, monkeypatch):
    laptop, project.folder = project.folder, tmp_path / "jobs"
    project.folder.mkdir()
    with minio_server() as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        project.storage = s3.new_bucket()
        register(project, prefect_server)
        pool, project.folder = project.folder, laptop
        project.job(LINEAR)
        job = {"entrypoint": "train.py:train", "workers": 2, "config": {"lr": 0.01, "waits": True}}
        job["checkpoint"] = {"keep": 1, "keep_every": 10}
        (laptop / "job.yaml").write_text(json.dumps(job))
        (laptop / "words.txt").write_text("from the laptop")

        assert "relight-train/train" in project.cli(
            "submit", "job.yaml", "--deployment", "x", code=2
        )
        waits, project.run_id, link = project.cli("submit", "job.yaml").splitlines()
        assert "none is up in the work pool relight" in waits
        project.cli("submit", "job.yaml", "--run-id", fork := "never")
        assert project.read().status == "PENDING" and "/runs/flow-run/" in link
        project.cli("cancel", fork)
        hidden, project.folder = laptop.rename(tmp_path / "out of sight"), pool
        logs = project.start("logs", project.run_id, "--follow")
        project.start("worker", "start", "--pool", "relight", program="prefect")

        os.kill(until(lambda: project.notes("waits", rank=1))[0]["pid"], signal.SIGKILL)
        until(lambda: project.notes("waits", attempt=2))
        project.cli("cancel", project.run_id)
        assert logs.wait(60) == 0 and "from the laptop" in logs.output()
        project.raise_flag("go on")
        assert "FINISHED at step 40" in project.cli("resume", project.run_id)
        run = project.read()
        assert [attempt.outcome for attempt in run.attempts] == ["failed", "cancelled", "finished"]
        assert [commit.step for commit in run.checkpoints] == [10, 20, 30, 40]
        assert (project.read(fork).status, project.read(fork).attempts) == ("ABORTED", ())

        project.folder = hidden
        flags = "--from", f"{run.run_id}@20", "--set", "config.lr=0.1", "--workers", 1
        project.cli("submit", "job.yaml", "--run-id", "faster", "--follow", *flags)
        compared = json.loads(project.cli("compare", run.run_id, "faster", "--json"))
        assert compared["differences"]["job"]["config.lr"] == {run.run_id: 0.01, "faster": 0.1}
        slower, faster = (each["metrics"]["loss"]["last"] for each in compared["runs"])
        assert faster < slower / 10
        project.cli("report", run.run_id, "faster", "--output", "day.html")
        assert "killed by SIGKILL" in (hidden / "day.html").read_text()


@pytest.mark.slow
@pytest.mark.no_ray
def test_a_submitted_run_never_waits_for_a_flow_run_that_is_over(project, prefect_server):
    register(project, prefect_server)
    project.job(LOOP, secrets=["NOT_ON_THE_POOL"])
    for run_id in ("refused", "withdrawn"):
        project.cli("submit", "job.yaml", "--run-id", run_id)
    [refused], [withdrawn] = map(prefect_server.flow_runs, ("refused", "withdrawn"))

    prefect_server.cancel(withdrawn["id"])
    project.start("flow-run", "execute", refused["id"], program="prefect").wait(120)
    recover([project.storage])

    assert "NOT_ON_THE_POOL is not set" in project.read("refused").error.message
    assert project.read("withdrawn").status == "ABORTED"


@pytest.mark.slow
def test_a_jobs_packages_are_installed_once_and_pips_error_is_shown(project, light_node):
    with zipfile.ZipFile(project.shared / "own_package-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("own_package.py", "")
        wheel.writestr(
            "own_package-1.0.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: own_package\nVersion: 1.0\n",
        )
        wheel.writestr(
            "own_package-1.0.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        )
        wheel.writestr("own_package-1.0.dist-info/RECORD", "")
    source = """
        import own_package

        def train():
            note(file=own_package.__file__, made=os.stat(own_package.__file__).st_mtime_ns)
            if on(1):
                die()
    """
    index = ["--no-index", f"--find-links {project.shared}"]
    (project.folder / "requirements.txt").write_text(
        "\r\n".join([*index, "own_package  # ours"]), "utf-16"
    )
    run = project.run(project.job(source, pip="requirements.txt", workers=2, resources=light_node))

    assert [attempt.outcome for attempt in run.attempts] == ["failed", "finished"]
    assert len({(note["file"], note["made"]) for note in project.notes("file")}) == 1
    assert sum("install the job's packages" in what for what in project.watcher.waits) == 1

    project.run_id += "-2"
    index.append("--extra-index-url http://me:FAKE_pw@127.0.0.1:1/simple")  # unused: --no-index
    run = project.run(project.job(source, pip=[*index, "own_package==2"], resources=light_node))
    assert "FAKE_pw" not in run.model_dump_json()
    assert run.status == "ERRORED"
    assert "No matching distribution found for own_package==2" in run.error.message
