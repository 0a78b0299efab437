"""One rule chooses the best checkpoint, and a metric has one name."""

import json

import pytest

import relight
from relight.errors import JobError, Refused
from relight.job.best import Best, Promote, mode_by_name
from relight.job.model import Job, changed, parse_job
from relight.job.sections import Checkpoints
from relight.run.attempt import Progress
from relight.run.events import Point
from relight.run.model import Trial
from relight.run.records import AttemptEnded, AttemptStarted, Claimed, Evaluated, Tried
from relight.runtime.controller.best_metric import missing_metric
from relight.runtime.controller.callbacks import Callbacks
from relight.runtime.controller.rank_states import RankStates
from relight.runtime.controller.reporter import Reporter, Watcher
from relight.storage import models
from relight.storage.runlog import lease
from relight.tasks.claim import claim_record
from relight.tasks.promote import candidate, judge
from relight.tasks.sweep import outcomes
from tests.storage.owners import commit, finish, put, save, steps

SPACE = {"config.x": {"grid": [1, 2]}}


def job_with(*overrides, **fields):
    return changed({"entrypoint": "net.py:f", **fields}, overrides)


def recorded(job):
    return json.loads(job.model_dump_json())


def own_with(storage, *overrides, run_id="run", **fields):
    job = recorded(job_with(*overrides, **fields))
    return lease.claim(storage, run_id, lambda _: Claimed(owner=lease.this_process(), job=job))


def test_a_name_gives_max_only_where_that_is_plain():
    gains = ["accuracy", "val/acc", "eval_f1", "top5", "mAP", "mIoU", "valAccuracy", "rougeL"]
    others = ["loss", "top1_err", "dice_loss", "fid_score", "accumulated", "laptop", "quality"]
    assert [name for name in gains + others if mode_by_name(name) == "max"] == gains


@pytest.mark.parametrize(("metric", "mode"), [("quality", "max"), ("accuracy", "min")])
@pytest.mark.parametrize("section", ["checkpoint.best", "promote", "sweep"])
def test_a_mode_that_is_left_out_comes_from_another_section(section, metric, mode):
    named = {"metric": metric}
    sections = {"checkpoint": {"best": named}, "promote": named, "sweep": named | {"space": SPACE}}
    job = job_with(f"{section}.mode={mode}", **sections)
    trial = job.for_trial({"config.x": 1})
    assert {each.mode for each in (job.sweep, trial.promote, trial.checkpoint.best)} == {mode}


def test_sections_that_are_models_share_a_mode_only_for_the_same_metric():
    saving = Checkpoints(keep=1, best=Best(metric="quality"))
    for metric, mode in (("quality", "max"), ("other", "min")):
        job = Job(
            entrypoint="a.py:f", checkpoint=saving, promote=Promote(metric=metric, mode="max")
        )
        assert (job.checkpoint.best.mode, job.checkpoint.keep) == (mode, 1)


@pytest.mark.parametrize(
    ("promote", "message"),
    [
        ({"metric": "x", "mode": "min"}, "checkpoint.best.mode is max and promote.mode is min"),
        ({"metric": "x", "mode": "most"}, "promote.mode should be"),
        ({"min_delta": 1}, "promote.metric is missing"),
        ({"metric": ["x"]}, "promote.metric should be"),
    ],
)
def test_a_bad_rule_is_refused(promote, message):
    best = {"best": {"metric": "x", "mode": "max"}}
    with pytest.raises(JobError, match=message):
        parse_job({"entrypoint": "a.py:f", "checkpoint": best, "promote": promote})


@pytest.mark.parametrize(
    ("before", "after", "mode"),
    [({"metric": "acuracy"}, "accuracy", "max"), ({"metric": "qulity", "mode": "max"}, "q", "max")],
)
def test_a_resume_that_corrects_the_metric_keeps_only_a_mode_that_was_chosen(before, after, mode):
    fields = recorded(job_with(promote=before))
    assert changed(fields, [f"promote.metric={after}"]).promote.mode == mode


@pytest.mark.parametrize("section", ["checkpoint.best", "promote"])
@pytest.mark.parametrize(
    ("name", "metrics"),
    [("accuracy", lambda x: {"accuracy": x}), ("val/loss", lambda x: {"val": {"loss": 1 - x}})],
)
def test_all_that_choose_a_checkpoint_choose_the_same(disk, tmp_path, section, name, metrics):
    def train(run_id, top):
        log = own_with(disk, f"{section}.metric={name}", run_id=run_id)
        for step, share in enumerate([0.25, 1, 0.5, 0.125], start=1):
            commit(log, put(log, step, **metrics(top * share)), keep=1)
        return finish(log)

    run, worse = train("run", 1), train("worse", 0.5)

    assert steps(run) == [2, 4]
    assert (
        relight.fetch(disk, "run", tmp_path / "f", best=True) / "weights"
    ).read_text() == "step 2"
    assert candidate(run)[0].step == relight.promote(disk, "run").step == 2
    trial = outcomes.ended(Trial(number=1, run_id="run", params={}), run, name)
    assert (trial.status, trial.score) == ("FINISHED", 1 if name == "accuracy" else 0)
    verdict = judge(worse, *candidate(worse), worse.rules.promote, models.read_model(disk, "net"))
    assert (verdict.promoted, verdict.score) == (False, 0.5)


def test_promote_judges_the_checkpoint_that_checkpoint_best_has_chosen(disk):
    log = own_with(disk, "checkpoint.best.metric=loss", "promote.metric=f1")
    save(log, 1, loss=1, f1=0.5), save(log, 2, loss=2, f1=0.9)
    assert candidate(log.run)[0].step == relight.promote(disk, "run").step == 1
    assert log.run.rules.promote.metric == "f1"


def test_an_evaluation_adds_to_a_nested_metric_and_replaces_none_of_it(disk):
    log = own_with(disk, "checkpoint.best.metric=val/loss")
    saved = save(log, 1, val={"loss": 1})
    run = log.append(Evaluated(commit=saved.index, metrics={"val": {"acc": 2}}))
    assert run.best_of(run.checkpoints).metrics == {"val": {"loss": 1, "acc": 2}}
    assert run.metrics == {"val/acc": 2}


def test_the_latest_value_of_each_nested_metric_is_kept_and_crowds_out_no_other():
    ranks = RankStates()
    reports = [{"val": {"loss": 1}}, {"val": {f"class {n}": n for n in range(500)}}, {"loss": 2}]
    reports.append({"test": {"loss": 3}})
    ranks.note_metrics(0, [Point(1, 0, 0, 1, metrics) for metrics in reports])
    expected = {"val/loss": 1, "val/class 0": 0, "loss": 2, "test/loss": 3}
    assert expected.items() <= ranks.progress().metrics.items()


def test_a_metric_that_no_save_has_is_named_at_the_first_save_and_once(disk):
    told = []

    class Listener(Watcher):
        def event(self, event):
            told.append(event.message or event.kind)

    log = own_with(disk, "checkpoint.best.metric=val.loss")
    reporter = Reporter(log, Listener(), Callbacks(job_with(), lambda: False))
    for step in (1, 2):
        save(log, step, val={"loss": step})
        reporter.tell_checkpoint(log.run)
    reporter.journal.close()
    first, warning, second = told
    assert first == second == "checkpoint"
    assert "checkpoint.best.metric is 'val.loss'" in warning and "Did you mean val/loss?" in warning


@pytest.mark.parametrize(
    ("section", "reported", "outcome", "is_named"),
    [
        ("checkpoint.best", {"loss": 1}, "failed", False),
        ("checkpoint.best", {"f1": 1}, "failed", True),
        ("checkpoint.best", {}, "finished", True),
        ("promote", {"f1": 1}, "finished", False),
        ("promote", {}, "finished", True),
    ],
)
def test_a_timed_save_before_the_first_score_is_no_sign_of_a_wrong_name(
    disk, section, reported, outcome, is_named
):
    log = own_with(disk, f"{section}.metric=f1")
    log.append(AttemptStarted(number=1, workers=1, from_step=0))
    save(log, 1)
    run = log.append(AttemptEnded(outcome=outcome, progress=Progress(metrics=reported)))
    assert bool(missing_metric(run)) == is_named


def test_a_metric_that_evaluate_should_give_is_named_at_its_first_result(disk):
    log = own_with(disk, "checkpoint.best.metric=f1", "evaluate.entrypoint=net.py:score")
    saved = save(log, 1, loss=1)
    assert missing_metric(log.run) is None
    assert "F1" in missing_metric(log.append(Evaluated(commit=saved.index, metrics={"F1": 1})))


def test_a_sweeps_metric_may_be_corrected_only_until_a_trial_has_a_score(disk):
    log = own_with(disk, sweep={"metric": "loss", "space": SPACE})
    job, owner = changed(log.run.job, ["sweep.metric=f1"]), lease.this_process()
    run = log.append(Tried(trial=Trial(number=1, run_id="t", params={}, status="ERRORED")))
    assert claim_record(disk, run, job, owner, None).job["sweep"]["mode"] == "max"
    run = log.append(Tried(trial=Trial(number=1, run_id="t", params={}, score=1)))
    with pytest.raises(Refused, match="scored by 'loss'"):
        claim_record(disk, run, job, owner, None)
