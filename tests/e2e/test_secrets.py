import json

import pytest
from prefect import get_client

import relight
from relight.errors import JobError, Refused
from relight.job.model import changed
from relight.run.records import Claimed, Ended
from relight.storage.runlog import lease
from relight.storage.store import Store

SOURCE = """
    def train(config):
        note(got=[config["api_key"], os.environ["HF_TOKEN"]])
        relight.report({"loss": 1.0}, step=1)
        save(1, metrics={"loss": 1.0})

    def callback(event):
        if event.kind == "checkpoint" and not flag("mended"):
            raise ValueError(f"cannot log in with {os.environ['LISTED']}")
"""


def assert_nothing_holds_a_secret(project):
    files = [file for file in (project.folder.parent / "runs").rglob("*") if file.is_file()]
    assert not [file for file in files if b"FAKE" in file.read_bytes()]
    assert "FAKE" not in str([project.watcher.events, project.watcher.said])


@pytest.mark.slow
@pytest.mark.no_ray
def test_secrets_stay_out_of_a_run_that_fails_and_is_resumed_and_promoted(project, monkeypatch):
    monkeypatch.setenv("LISTED", "FAKE_listed")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    job = project.job(
        SOURCE,
        env={"HF_TOKEN": "FAKE_env"},
        config={"api_key": "FAKE_config"},
        secrets=["LISTED"],
        callbacks=["train.py:callback"],
        failure={"max_failures": 0},
    )
    run = project.run(job, retrain=True)
    assert run.error.message.endswith("cannot log in with ***")

    with pytest.raises(JobError, match=r"Export .*RELIGHT_SECRET_TRAIN_ENV_HF_TOKEN"):
        project.run(changed(run.job, ["config.api_key=FAKE_new"]))
    monkeypatch.setenv("RELIGHT_SECRET_TRAIN_ENV_HF_TOKEN", "FAKE_again")
    project.raise_flag("mended")
    run = project.run(changed(run.job, ["config.api_key=FAKE_new"]), retrain=True)

    got = [note["got"] for note in project.notes("got")]
    assert got == [["FAKE_config", "FAKE_env"], ["FAKE_new", "FAKE_again"]]
    assert (run.status, run.job_version) == ("FINISHED", 1)
    assert relight.read_model(project.storage, "train").config == run.job["config"]
    with get_client(sync_client=True) as client:
        flow_runs = [run for run in client.read_flow_runs() if project.run_id in run.name]
        assert flow_runs
        assert "FAKE_" not in str([*flow_runs, *client.read_artifacts()])
    assert_nothing_holds_a_secret(project)


@pytest.mark.plain
def test_a_run_whose_log_holds_its_secrets_resumes_with_them(project):
    job = project.job(SOURCE, env={"HF_TOKEN": "FAKE_env"}, config={"api_key": "FAKE_config"})
    claimed = Claimed(owner=lease.this_process(), job=job.model_dump())
    log = lease.claim(Store(project.storage), project.run_id, lambda run: claimed)
    log.append(Ended(status="ABORTED"))

    run = project.run(changed(project.read().job, ["config.lr=2"]))
    assert [note["got"] for note in project.notes("got")] == [["FAKE_config", "FAKE_env"]]
    assert run.status == "FINISHED" and "FAKE" not in run.model_dump_json()


@pytest.mark.plain
def test_a_sweep_s_trials_get_their_secrets(project):
    sweep = {"metric": "loss", "space": {"config.api_key": {"grid": ["FAKE_one", "FAKE_two"]}}}
    run = project.run(project.job(SOURCE, env={"HF_TOKEN": "FAKE_env"}, sweep=sweep))

    got = [note["got"] for note in project.notes("got")]
    assert got == [["FAKE_one", "FAKE_env"], ["FAKE_two", "FAKE_env"]]
    assert len({json.dumps(trial.params) for trial in run.trials}) == 2
    sweep["space"]["config.api_key"]["grid"].insert(0, "FAKE_new")
    with pytest.raises(Refused, match="recorded only by their position"):
        project.run(project.job(SOURCE, env={"HF_TOKEN": "FAKE_env"}, sweep=sweep))
    assert_nothing_holds_a_secret(project)
