"""What worked in the first release still does. Its fixture was written by commit 178c222 itself."""

import json
import shutil
from pathlib import Path

import pytest

import relight
from tests.project import RELIGHT
from tests.released import interface, program

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1-release"
STORED_AT = "/tmp/project"


def stored(name):
    return json.loads((FIXTURE / f"{name}.json").read_text())


def lost(then, now, where=""):
    """The keys and names that are gone, and the values that have changed."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from lost(value, now[key], f"{where}.{key}") if key in now else [f"{where}.{key}"]
    elif isinstance(then, list) and all(isinstance(each, str) for each in then):
        yield from (f"{where}.{name}" for name in then if name not in now)
    elif isinstance(then, list) and len(then) == len(now):
        for number, pair in enumerate(zip(then, now, strict=True)):
            yield from lost(*pair, f"{where}.{number}")
    elif then != now:
        yield f"{where}: {then!r} is now {now!r}"


@pytest.fixture
def old(project):
    shutil.copytree(FIXTURE / "runs", project.storage)
    shutil.copy(program.__file__, project.folder)
    return project


def test_every_call_class_flag_and_job_field_is_there_with_its_default():
    then, now = stored("interface"), interface.describe()
    assert list(lost(then, now)) == []
    for name, before in then["calls"].items():
        added = (each for key, each in now["calls"][name].items() if key not in before)
        assert all(default is not None for *_, default in added), name


def test_show_prints_all_that_it_did(old):
    then = (FIXTURE / "show.json").read_text().replace(f"{STORED_AT}/runs/", f"{old.storage}/")
    assert list(lost(json.loads(then), json.loads(old.cli("show", "first", "--json")))) == []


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
def test_its_deployments_run(old, prefect_server, flow):
    text = json.dumps(stored("deployments")[flow]).replace(f"{STORED_AT}/runs", old.storage)
    text = text.replace(STORED_AT, str(old.folder))
    fields = json.loads(text.replace('"cluster": "local"', f'"cluster": "{old.cluster}"'))
    flow_id = prefect_server.post("flows/", name=flow)["id"]
    made = prefect_server.post("deployments/", name=old.run_id, flow_id=flow_id, **fields)
    flow_run = prefect_server.post(f"deployments/{made['id']}/create_flow_run")["id"]

    output = old.cli("flow-run", "execute", flow_run, program=Path(RELIGHT).with_name("prefect"))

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
