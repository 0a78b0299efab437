"""Retraining: what is promoted, and whose turn it is."""

import os
import signal
from pathlib import Path

import pytest

import relight
from relight.examples import growing
from relight.flows import retrain
from relight.job.model import load_job
from tests.served import Served
from tests.waiting import until

pytestmark = pytest.mark.no_ray

SCORES = """
    def train(config):
        baseline = relight.baseline()
        note(baseline=baseline and (baseline.path / "step").read_text())
        if config.get("linger"):
            time.sleep(600)
        save(config["step"], metrics=config["metrics"])
"""


def offer(project, step, **metrics):
    config = {"step": step, "metrics": metrics}
    rule = {"metric": "loss", "min_delta": 0.01}
    project.run_id = f"{project.run_id[:12]}-{step}"
    return project.run(project.job(SCORES, config=config, promote=rule), retrain=True)


def test_only_a_better_model_is_promoted(project, prefect_server):
    first = offer(project, 1, loss=0.5)
    barely = offer(project, 2, loss=0.495)
    better_today = offer(project, 3, loss=0.6, baseline_loss=0.9)
    unscored = offer(project, 4, accuracy=1)

    assert (first.promotion.version, better_today.promotion.version) == (1, 2)
    assert (barely.status, barely.promotion.promoted) == ("FINISHED", False)
    assert (unscored.status, unscored.promotion) == ("ERRORED", None)
    assert "'loss'" in unscored.error.message
    assert [note["baseline"] for note in project.notes("baseline")] == [None, "1", "1", "3"]
    relight.delete(project.storage, better_today.run_id)
    model = relight.read_model(project.storage, "train")
    assert (model.fetch(project.shared / "model") / "step").read_text() == "3"

    events = {"relight.model.promoted", "relight.run.ended"}
    until(lambda: prefect_server.events(f"relight.run.{first.run_id}") == events, "the events")


@pytest.mark.slow
def test_a_retraining_is_skipped_while_the_last_runs_but_not_once_that_has_crashed(project):
    project.job(SCORES, config={"linger": True}, lease_s=2)
    first = project.start("run", "job.yaml", "--retrain", "--run-id", "first")
    until(lambda: project.notes("baseline"))
    job = project.job(SCORES, config={"step": 1, "metrics": {}}, lease_s=2)

    state = retrain(job, return_state=True)
    assert state.name == "Skipped" and "first" in state.message
    assert [run.run_id for run in relight.list_runs(project.storage)] == ["first"]

    os.kill(first.pid, signal.SIGKILL)
    assert retrain(job).promotion.version == 1


@pytest.mark.slow
def test_a_schedule_retrains_on_data_that_grows(project, prefect_server):
    data = project.shared / "data"
    growing.add_batch(data)
    fields = [f"config.data={data}", f"cluster={project.cluster}", f"name={project.run_id}"]
    job = load_job(
        str(Path(growing.__file__).with_suffix(".yaml")), [*fields, f"storage={project.storage}"]
    )
    (project.folder / "job.yaml").write_text(job.model_dump_json())
    served = Served(project, prefect_server, "--cron", "0 2 * * *")
    deployment = served.deployment("relight-retrain")
    assert deployment["schedules"][0]["schedule"]["cron"] == "0 2 * * *"

    def bring_the_next_night_forward(number):
        which = {
            "deployment_id": {"any_": [deployment["id"]]},
            "state": {"type": {"any_": ["SCHEDULED"]}},
        }
        night = until(
            lambda: prefect_server.post(
                "flow_runs/filter", flow_runs=which, sort="EXPECTED_START_TIME_ASC"
            )
        )[0]
        assert night["auto_scheduled"]
        prefect_server.post(
            f"flow_runs/{night['id']}/set_state",
            state={"type": "SCHEDULED", "state_details": {"scheduled_time": night["created"]}},
            force=True,
        )
        until(lambda: prefect_server.state(night["id"]) == "COMPLETED", "the retraining")
        return relight.read_model(project.storage, job.name, number)

    first = bring_the_next_night_forward(1)
    for _ in range(8):
        growing.add_batch(data)
    second = bring_the_next_night_forward(2)

    assert (first.metrics["rows"], second.metrics["rows"]) == (150, 1350)
    assert second.metrics["accuracy"] > second.metrics["baseline_accuracy"]
