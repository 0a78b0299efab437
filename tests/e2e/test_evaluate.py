"""Checkpoints are scored beside training."""

import os
import signal

import pytest

import relight
from tests.ray_cluster import reservations
from tests.waiting import is_alive, until

EVALUATE = {"entrypoint": "train.py:score"}
STEPS = """
    def train(config):
        for step in range(resumed() + 1, 6):
            wait_for(f"step {step}") if config.get("is_paced") else None
            save(step)

    def step_of(checkpoint):
        return int((checkpoint.path / "step").read_text())
"""


def test_a_slow_evaluation_keeps_its_checkpoint_skips_to_the_newest_and_picks_the_best(project):
    source = f"""{STEPS}
    def score(checkpoint, config):
        note(scoring=checkpoint.step)
        print("scoring")
        wait_for("score")
        return {{"error": step_of(checkpoint) * config["unit"]}}
    """
    checkpoint = {"keep": 1, "best": {"metric": "error"}}
    config = {"is_paced": True, "unit": 10}
    job = project.job(source, evaluate=EVALUATE, checkpoint=checkpoint, config=config)

    def train_on_while_it_scores():
        project.raise_flag("step 1")
        until(lambda: project.notes("scoring"))
        for step in range(2, 6):
            project.raise_flag(f"step {step}")
        run = project.until(lambda run: run.waiting_for == "the last checkpoint to be scored")
        assert [commit.step for commit in run.checkpoints] == [1, 5]
        project.raise_flag("score")

    run = project.run(job, train_on_while_it_scores, retrain=True)

    assert [(c.step, c.metrics) for c in run.checkpoints] == [
        (1, {"error": 10}),
        (5, {"error": 50}),
    ]
    assert relight.read_metrics(project.storage, run.run_id) == {"error": [(1, 10), (5, 50)]}
    assert (run.promotion.step, project.lines()) == (1, ["[evaluate] scoring"] * 2)
    assert reservations(run.run_id) == []


@pytest.mark.plain
def test_a_retraining_scores_the_promoted_model_on_todays_data(project):
    source = f"""{STEPS}
    def score(checkpoint, config):
        is_new = relight.context().run_id in checkpoint.url
        return {{"error": config["new" if is_new else "old"]}}
    """
    promotions = []
    for config in ({"new": 1}, {"new": 5, "old": 9}):
        project.run_id += "-next"
        job = project.job(source, evaluate=EVALUATE, promote={"metric": "error"}, config=config)
        promotions.append(project.run(job, retrain=True).promotion)

    assert [(p.version, p.score, p.baseline_score) for p in promotions] == [(1, 1, None), (2, 5, 9)]


@pytest.mark.plain
def test_it_has_a_budget_of_its_own_and_a_resume_renews_that(project):
    source = f"""{STEPS}
    def score(checkpoint, config):
        if not project_has_died():
            die()
        if not flag("fixed"):
            raise ValueError("bad labels")
        return {{"error": 1}}

    def project_has_died():
        return "died" in (SHARED / "notes").read_text()
    """
    job = project.job(source, evaluate=EVALUATE, failure={"max_failures": 1})
    run = project.run(job)

    assert (run.status, run.step, len(run.attempts)) == ("ERRORED", 5, 1)
    assert (run.error.type, run.evaluation.failures) == ("ValueError", 2)
    assert "bad labels" in run.error.traceback and "SIGKILL" in project.watcher.warnings[0]

    project.raise_flag("fixed")
    run = project.run(job)
    assert (run.status, run.checkpoints[-1].metrics) == ("FINISHED", {"error": 1})


@pytest.mark.plain
def test_with_no_room_beside_training_it_scores_the_last_checkpoint_afterwards(project):
    source = f"{STEPS}\n    def score(checkpoint, config): return {{'error': step_of(checkpoint)}}"
    job = project.job(source, evaluate=EVALUATE, resources={"CPU": 8}, config={"is_paced": True})

    def finish_once_it_waits():
        project.raise_flag("step 1")
        until(lambda: any("evaluation waits for" in each for each in project.watcher.warnings))
        for step in range(2, 6):
            project.raise_flag(f"step {step}")

    run = project.run(job, finish_once_it_waits)
    assert relight.read_metrics(project.storage, run.run_id) == {"error": [(5, 5)]}


@pytest.mark.slow
def test_it_ends_with_a_cancel_or_the_controller_and_is_taken_up_again(project):
    source = f"""{STEPS}
    def score(checkpoint, config):
        note(scoring=checkpoint.step)
        wait_for("score")
        return {{"error": step_of(checkpoint)}}
    """
    project.job(source, evaluate=EVALUATE)
    for count, number in enumerate((signal.SIGTERM, signal.SIGKILL)):
        owner = project.start_run()
        pid = until(lambda: project.notes("scoring")[count:])[0]["pid"]  # noqa: B023
        os.kill(owner.pid, number)
        assert owner.wait(60) == (130 if number == signal.SIGTERM else -9)
        until(lambda: not (is_alive(pid) or reservations(project.run_id)))  # noqa: B023

    project.raise_flag("score")
    assert project.start_run().wait(120) == 0
    assert project.read().checkpoints[-1].metrics == {"error": 5}
