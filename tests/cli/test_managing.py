import io
from pathlib import Path

import pytest

from relight.run.model import Status
from relight.run.records import Ended
from relight.storage.runlog.heartbeat import Heartbeat
from tests.cli.stored_runs import failed_once, recovered


def test_a_checkpoint_and_a_promoted_model_can_be_fetched(relight):
    recovered("runs", "a")
    assert "digits@1" in relight("promote", "a", "--step", 10).out
    assert "digits@1" in relight("fetch", "digits@latest", "model").out
    assert "step 30 of a" in relight("fetch", "a", "newest").out
    assert Path("model/model.pt").read_text() == "weights at 10"
    assert Path("newest/model.pt").read_text() == "weights at 30"


@pytest.mark.parametrize(
    ("flags", "typed", "deleted"),
    [([], "", False), ([], "\n", False), ([], "y\n", True), (["--yes"], "", True)],
)
def test_delete_needs_a_yes(relight, monkeypatch, flags, typed, deleted):
    recovered("runs", "a")
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert relight("delete", "a", *flags).code == (0 if deleted else 2)
    assert relight("show", "a").code == (2 if deleted else 0)


def test_cancel_waits_for_the_owner_and_says_how_to_go_on(relight):
    log = failed_once("runs", "a")
    with Heartbeat(log, on_cancel=lambda: log.append(Ended(status=Status.ABORTED))):
        out = relight("cancel", "a").out
    assert out.splitlines() == [
        "Run a is ABORTED at step 16. To go on from its checkpoint at step 10:",
        "  relight resume a",
    ]


def test_cancel_leaves_an_ended_run_as_it_is(relight):
    recovered("runs", "a")
    assert "already ended: it is FINISHED" in relight("cancel", "a").out


def test_a_models_version_is_deleted_by_its_number(relight):
    recovered("runs", "a")
    relight("promote", "a")
    assert "Deleted digits@1" in relight("delete", "digits@1", "--yes").out
    assert (relight("fetch", "digits@1", "model").code, relight("show", "a").code) == (2, 0)
