"""Whole runs that are judged by a metric: retraining, rolling back, forking and sweeping."""

import pytest

import relight

pytestmark = pytest.mark.plain

PEAKS = """
    def train(config):
        for step, share in enumerate([0.25, 1, 0.5, 0.125], start=1):
            save(step, metrics={"val": {"accuracy": config["top"] * share}})
"""


def test_a_retraining_keeps_and_promotes_the_best_and_a_rollback_serves_it_again(project):
    checkpoint = {"keep": 1, "best": {"metric": "val/accuracy"}}
    runs = []
    for top in (0.8, 0.4, 0.9):
        project.run_id = f"top-{top}"
        job = project.job(PEAKS, config={"top": top}, checkpoint=checkpoint)
        runs.append(project.run(job, retrain=True))

    assert [(run.promotion.step, run.promotion.version) for run in runs] == [
        (2, 1),
        (2, None),
        (2, 2),
    ]
    assert project.watcher.warnings == []
    served = relight.promote(project.storage, "top-0.8")
    assert (served.version, served.metrics) == (3, {"val": {"accuracy": 0.8}})


def test_a_misspelt_metric_is_named_and_a_fork_records_its_parent(project):
    checkpoint = {"best": {"metric": "val/acuracy"}}
    parent = project.run(project.job(PEAKS, config={"top": 1}, checkpoint=checkpoint))
    [warning] = project.watcher.warnings
    assert "Did you mean val/accuracy?" in warning

    project.run_id += "-fork"
    fork = project.run(project.job("def train(): note(at=resumed())", start_from=parent.run_id))
    assert (fork.parent.step, project.notes("at")[0]["at"]) == (4, 4)


def test_a_sweep_that_is_resumed_with_another_grid_runs_the_new_points(project):
    for values in ([0.5, 0.25], [0.75, 0.5]):
        sweep = {"metric": "val/accuracy", "space": {"config.top": {"grid": values}}}
        run = project.run(project.job(PEAKS, sweep=sweep))

    assert [trial.params["config.top"] for trial in run.trials] == [0.5, 0.25, 0.75]
    assert (run.status, run.best) == ("FINISHED", run.trials[2].run_id)
