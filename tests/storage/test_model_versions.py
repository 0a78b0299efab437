"""Rolling back to a model's version, and deleting one."""

import pytest

import relight
from relight.errors import Refused, StorageError
from relight.run.attempt import Pace, Progress
from relight.run.model import CodeInfo, Trial, now
from relight.run.records import AttemptEnded, AttemptStarted, Claimed, Tried
from relight.storage import code, models
from relight.storage.runlog import lease
from relight.storage.store import Store
from tests.storage.owners import finish, own, save


def trained(storage, run_id, source=None):
    """A finished run with the steps 1 and 2. Its code, config and weights each hold its id."""
    data = source or f"code of {run_id}".encode()
    info = CodeInfo(hash="", archive=code.named(data, ".zip"))
    job = {"name": "net", "config": {"note": f"config of {run_id}"}}
    claimed = Claimed(owner=lease.this_process(flow="train"), job=job, code=info)
    log = lease.claim(storage, run_id, lambda _: claimed)
    code.store(log.store.at("code"), {info.archive: data})
    for step in (1, 2):
        save(log, step, {"weights": f"step {step} of {run_id}".encode()})
    return finish(log)


def stored_text(storage):
    return b" ".join(storage.read(f"_models/{path}") for path in storage.sizes("_models")).decode()


def test_a_rollback_gives_the_version_that_was_served_also_when_it_is_repeated(disk):
    trained(disk, "mon"), trained(disk, "tue")
    served = relight.promote(disk, "mon", step=1)
    relight.promote(disk, "tue")
    for version in (3, 4):
        model = relight.promote(disk, "mon")
        assert (model.version, model.step, model.files) == (version, 1, served.files)
    assert relight.promote(disk, "mon", step=2).step == 2


def test_a_run_that_is_being_served_and_has_trained_on_offers_its_new_checkpoint(disk):
    trained(disk, "mon"), trained(disk, "tue")
    for run_id in ("mon", "tue", "mon"):
        relight.promote(disk, run_id)
    log = own(disk, "mon")
    log.append(AttemptStarted(number=1, workers=1, from_step=2))
    pace = Pace(first_step=3, first_at=now(), last_step=3, last_at=now())
    log.append(AttemptEnded(outcome="finished", progress=Progress(pace=pace)))
    save(log, 3)
    assert relight.promote(disk, "mon").step == 3


def test_a_sweep_rolls_back_to_the_trial_that_was_served_though_another_is_now_its_best(disk):
    sweep = own(disk, "s", sweep={"metric": "loss"})
    for number in (1, 2):
        run_id = trained(disk, f"s-{number}").run_id
        trial = Trial(number=number, run_id=run_id, params={}, status="FINISHED", score=-number)
        sweep.append(Tried(trial=trial))
    relight.promote(disk, "s-1")
    relight.promote(disk, trained(disk, "tue").run_id)
    assert (sweep.run.best, relight.promote(disk, "s").run_id) == ("s-2", "s-1")


def test_a_new_run_with_a_deleted_runs_id_is_no_rollback(disk):
    relight.promote(disk, trained(disk, "mon").run_id, step=1)
    relight.promote(disk, trained(disk, "tue").run_id)
    relight.delete(disk, "mon")
    assert relight.promote(disk, trained(disk, "mon").run_id).step == 2


def test_a_deleted_version_leaves_nothing_and_its_number_is_never_used_again(storage, tmp_path):
    runs = [trained(storage, run_id) for run_id in ("mon", "tue")]
    for run in runs:
        relight.promote(storage, run.run_id)
    assert all(f"{what} of tue" in stored_text(storage) for what in ("code", "config", "step 2"))

    relight.delete(storage, "net@2")

    assert "tue" not in stored_text(storage) and "code of mon" in stored_text(storage)
    assert relight.read_model(storage, "net", 2) is None
    assert relight.read_model(storage, "net").version == 1
    with pytest.raises(Refused, match="The latest version is 1"):
        relight.fetch(storage, "net@2", tmp_path / "out")
    newest = runs[1].checkpoints[-1]
    assert models.publish(storage, runs[1], newest, after=2) is None
    assert models.publish(storage, runs[1], newest, after=1).version == 3


def test_code_that_another_version_has_stays_until_that_is_deleted_too(disk, caplog):
    for run_id in ("mon", "tue"):
        relight.promote(disk, trained(disk, run_id, b"shared code").run_id)
    relight.delete(disk, "net@1")
    assert "shared code" in stored_text(disk) and "have it too: 2" in caplog.text
    relight.delete(disk, "net@2")
    assert "shared code" not in stored_text(disk)
    with pytest.raises(Refused, match="All of its versions were deleted"):
        models.named(disk, "net@latest")


def test_an_interrupted_delete_is_finished_by_repeating_it(disk, monkeypatch):
    def fail(store, paths):
        raise StorageError("the link is down")

    relight.promote(disk, trained(disk, "mon").run_id)
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(Store, "remove", fail)
        relight.delete(disk, "net@1")
    assert relight.read_model(disk, "net") is None and "code of mon" in stored_text(disk)
    relight.delete(disk, "net@1")
    assert "mon" not in stored_text(disk)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("net@latest", "by its number, as in net@1"),
        ("net@2", "The latest version is 1"),
        ("net@", "names no version"),
        ("nut@1", "None was promoted"),
        ("../net@1", "cannot be a model name"),
    ],
)
def test_a_delete_that_names_no_version_removes_nothing(disk, source, message):
    relight.promote(disk, trained(disk, "mon").run_id)
    before = disk.sizes()
    with pytest.raises(Refused, match=message):
        relight.delete(disk, source)
    assert disk.sizes() == before
