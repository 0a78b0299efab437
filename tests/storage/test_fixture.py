"""Every release must open what an earlier one wrote. Never regenerate a fixture: add another."""

import math
import shutil
from pathlib import Path

import pytest

import relight
from relight.storage import journal
from relight.storage.runlog import reader
from relight.storage.runlog.retraining_lock import acquire_lock
from relight.storage.store import Store
from tests.storage.owners import own, save, steps

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
RUN_ID = "digits-1"


@pytest.fixture
def old(tmp_path) -> Store:
    return Store(shutil.copytree(FIXTURE, tmp_path / "storage"))


@pytest.mark.parametrize("read", [reader.load, reader.glance, reader.replay])
def test_the_stored_run_opens_whole(old, read):
    run = read(old.at(RUN_ID))
    assert (run.name, run.status, run.step, run.log_length) == ("digits", "FINISHED", 25, 16)
    assert [(a.outcome, a.workers) for a in run.attempts] == [
        ("failed", 2),
        ("lost", 2),
        ("finished", 1),
    ]
    assert str(run.attempts[0].error) == "ValueError on rank 1: bad batch"
    assert (steps(run), [aside.commit.step for aside in run.set_aside]) == ([20, 25], [30])
    assert run.checkpoints[-1].metrics == {"loss": 0.04, "norm": math.inf}
    assert (run.promotion.version, run.job["entrypoint"]) == (1, "train.py:train")


def test_its_files_output_and_model_are_all_there(old, tmp_path):
    assert relight.verify(old, RUN_ID) == []
    assert [line.text for line in journal.read_lines(old.at(RUN_ID))] == ["done"]
    assert [point.step for point in journal.read_points(old.at(RUN_ID))] == [25]
    for source in (RUN_ID, "digits@1"):
        fetched = relight.fetch(old, source, tmp_path / source)
        assert (fetched / "model.bin").read_text() == "weights at step 25\n"


def test_it_can_be_resumed(old):
    assert acquire_lock(old, "digits", "digits-2", 1) is None
    log = own(old, RUN_ID)
    save(log, 30)
    assert (steps(log.run), log.run.set_aside) == ([20, 25, 30], ())


@pytest.mark.parametrize("read", [reader.load, reader.glance, reader.replay])
def test_a_sweep_of_format_2_opens_with_its_scores_code_and_model(read, tmp_path):
    """It was submitted, and its trials were scored by `evaluate`."""
    storage = Store(FIXTURE.with_name("format-2-log"))
    sweep, best = read(storage.at("rates")), read(storage.at("rates-002"))

    assert [(t.params["config.x"], t.score) for t in sweep.trials] == [(4, 2), (2, 1)]
    assert (sweep.best, sweep.submission.deployment) == (best.run_id, "relight-retrain/train")
    assert (best.checkpoints[-1].metrics, relight.verify(storage, "rates-002")) == ({"loss": 1}, [])
    code = relight.fetch(storage, "train@1", tmp_path / "code", code=True)
    assert "def score" in (code / "train.py").read_text()


@pytest.mark.parametrize("read", [reader.load, reader.glance, reader.replay])
def test_runs_of_format_3_open_with_a_withheld_secret_and_a_later_parent(read):
    storage = Store(FIXTURE.with_name("format-3"))
    keyed, fork = read(storage.at("keyed")), read(storage.at("fork"))

    assert keyed.job["config"] == {"api_key": "${RELIGHT_SECRET_NET_CONFIG_API_KEY}", "lr": 0.1}
    assert (steps(keyed), relight.verify(storage, "keyed")) == ([1, 2], [])
    assert (fork.parent.run_id, fork.parent.step, steps(fork)) == ("keyed", 2, [2])


@pytest.mark.parametrize("step", [2, 3])
def test_checkpoints_of_format_3_are_put_together_from_a_retired_one_s_file(step, tmp_path):
    storage = Store(FIXTURE.with_name("format-3"))
    fetched = relight.fetch(storage, "tuned", tmp_path / "out", step=step)

    parts = "first base layer\n" * 8000, f"adapter at step {step}\n", "other base layer\n" * 8000
    assert (fetched / "weights").read_text() == "".join(parts)
    assert relight.verify(storage, "tuned") == []


def test_a_model_of_format_3_opens_though_its_last_version_was_deleted(tmp_path):
    storage = Store(FIXTURE.with_name("format-3"))

    assert relight.read_model(storage, "net").version == 1
    assert (
        relight.fetch(storage, "net@latest", tmp_path / "m") / "weights"
    ).read_text() == "step 1"


@pytest.mark.parametrize("read", [reader.glance, reader.replay])
@pytest.mark.parametrize("run", ["format-1/digits-1", "format-2-release/runs/second"])
def test_a_resume_under_an_earlier_release_does_not_read_as_exact(read, run):
    fresh, *resumed = read(Store(FIXTURE.parent / run)).attempts
    assert fresh.resume is None
    assert {(each.resume.exact, str(each.resume)) for each in resumed} == {(False, "not verified")}
