"""What worked in the first release still does. Its fixture was written by commit 178c222 itself."""

import json

import pytest

import relight
from tests.released import program
from tests.released.release import Release, lost

RELEASE = Release("format-1-release", program)


@pytest.fixture
def old(project):
    return RELEASE.copy_into(project)


def test_every_call_class_flag_and_job_field_is_there_with_its_default():
    assert list(RELEASE.changes_to_its_interface()) == []


@pytest.mark.plain
def test_show_prints_all_that_it_did(old):
    shown = json.loads(old.cli("show", "first", "--json"))
    assert list(lost(RELEASE.stored("show", old), shown)) == []


@pytest.mark.plain
def test_its_run_goes_on_like_an_unbroken_one_and_beats_its_model(old):
    here = f"entrypoint={old.folder}/program.py:train", f"working_dir={old.folder}"
    changes = [f"--set={each}" for each in (*here, "config.steps=8")]
    old.cli("resume", "first", "--cluster", old.cluster, *changes)
    run = old.read("first")
    unbroken = old.run(relight.Job(**run.job))

    assert [attempt.from_step for attempt in run.attempts] == [0, 4]
    assert run.metrics["weight"] == unbroken.metrics["weight"] < -50
    assert [relight.read_model(old.storage, "released", n).step for n in (1, 2)] == [4, 8]


@pytest.mark.slow
@pytest.mark.parametrize("flow", ["relight-train", "relight-retrain", "relight-recover"])
@pytest.mark.no_ray
def test_its_deployments_run(old, prefect_server, flow):
    flow_run, output = RELEASE.run_deployment(old, prefect_server, flow)

    if flow == "relight-recover":  # it removes its own flow run, having found nothing to do
        assert "Completed" in output
    else:
        assert prefect_server.state(flow_run) == "COMPLETED"
        newest, _ = relight.list_runs(old.storage)
        assert newest.metrics == old.read("first").metrics


@pytest.mark.slow
def test_a_program_that_saves_by_hand_and_manages_its_runs(old, monkeypatch):
    from relight.flows import train

    monkeypatch.chdir(old.folder)
    job = relight.Job(
        entrypoint="program.py:by_hand",
        storage=old.storage,
        cluster=old.cluster,
        backend="none",
        datasets={"rows": "program.py:rows"},
        callbacks=["program.py:callback"],
        checkpoint={"every_steps": 1, "keep": 2},
    )
    run = train(job, run_id="mine")

    assert run.status == relight.Status.FINISHED
    assert [(each.step, each.metrics) for each in run.checkpoints] == [
        (step, {"rows": 2}) for step in (2, 3)
    ]
    assert relight.promote(old.storage, "mine", step=2).version == 1
    assert relight.verify(old.storage, "mine") == relight.verify(old.storage, "first") == []
    for run_id in ("mine", "first"):
        relight.delete(old.storage, run_id)
    assert (relight.fetch(old.storage, "program@1", "model") / "step").read_text() == "2"
    assert (relight.read_model(old.storage, "released").fetch("old") / "model.pt").exists()
