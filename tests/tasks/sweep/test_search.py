import pytest

from relight.errors import Error, JobError
from relight.job.model import changed, parse_job
from relight.job.sweep import Sweep
from relight.run.model import Trial
from relight.tasks.sweep import outcomes
from relight.tasks.sweep.search import Search

SPACE = {
    "config.lr": {"loguniform": [1e-5, 1e-1]},
    "config.depth": {"int": [1, 4]},
    "config.layers": {"choice": [[8, 8], None, {"a": 1}]},
    "workers": {"grid": [1, 2]},
}
SETTINGS = Sweep(metric="loss", space=SPACE, trials=30)


def trial(number, params=None, **fields):
    return Trial(number=number, run_id=f"s-{number}", params=params or {}, **fields)


def test_proposals_lie_in_the_space_improve_and_are_new_after_each_resume():
    trials = []
    for number in range(1, 31):
        params = Search(SETTINGS, "s", trials).propose(number)
        score = abs(params["config.lr"] - 1e-2) ** 0.1
        trials.append(trial(number, params, status="FINISHED", score=score))

    rates = [each.params["config.lr"] for each in trials]
    assert len(set(rates)) == 30 and 1e-5 <= min(rates) < max(rates) <= 1e-1
    assert [each.params["workers"] for each in trials] == [1, 2] * 15
    assert all(each.params["config.layers"] in SPACE["config.layers"]["choice"] for each in trials)
    assert min(t.score for t in trials[10:]) < min(t.score for t in trials[:10])


def test_the_pruner_remembers_its_rungs_across_a_resume_and_a_changed_space():
    past = [
        trial(n, {"config.lr": 5.0}, status="PRUNED", rungs={10: n, 30: n}) for n in range(1, 7)
    ]
    search = Search(SETTINGS, "s", past)
    assert [search.rung_at(step) for step in (9, 10, 29, 30, 100)] == [None, 10, 10, 30, 90]
    for number, value, is_behind in [(7, 1.5, False), (8, 4, True)]:
        search.propose(number)
        assert search.falls_behind(number, 10, value) == is_behind


@pytest.mark.parametrize(
    ("errors", "stops"),
    [
        (["KeyError: 'a' at 1e-3", "KeyError: 'a' at 0.25", "KeyError: 'a' at 7"], True),
        (["KeyError: 'a'", "KeyError: 'a'"], False),
        (["KeyError: 'a'", "KeyError: 'b'", "KeyError: 'a'"], False),
        (["Diverged: NaN"] * 3, False),
    ],
)
def test_only_the_same_error_in_the_first_trials_stops_a_sweep(errors, stops):
    failed = [
        trial(n, status="ERRORED", error=Error(*e.split(": "))) for n, e in enumerate(errors, 1)
    ]
    assert bool(outcomes.stopping_error(failed, SETTINGS)) == stops
    assert outcomes.to_resume(failed, SETTINGS) == (failed if stops else [])


@pytest.mark.parametrize(
    ("space", "said"),
    [
        ({"lr": {"uniform": [0, 1]}}, "lr is not a job field. Did you mean config.lr?"),
        ({"checkpoint.kep": {"int": [1, 3]}}, "checkpoint.kep is not a field. Did you mean keep?"),
        ({"workers": {"uniform": [1, 4]}}, "workers.min should be a whole number"),
        ({"storage": {"choice": ["a"]}}, "cannot differ between trials"),
        ({"config.lr": {"uniform": [2, 1]}}, "config.lr: the range [2, 1] is reversed"),
        ({"config.lr": {"int": [1, 1]}}, "config.lr: the range [1, 1] is empty"),
        ({"config.lr": {"loguniform": [0, 1]}}, "should begin above 0"),
        ({"config.lr": {"choice": []}}, "choice is empty"),
        ({"config.lr": {"normal": [0, 1]}}, "one of uniform, loguniform"),
        ({"config.lr": [1, 2]}, "{choice: [2, 4]}"),
        ({}, "sweep.space should be filled in"),
    ],
)
def test_a_bad_space_is_named(space, said):
    with pytest.raises(JobError) as refusal:
        parse_job({"entrypoint": "a.py:f", "sweep": {"metric": "loss", "space": space}})
    assert said in str(refusal.value)


def test_a_trials_job_has_its_values_and_the_sweeps_credentials():
    fields = {"entrypoint": "a.py:f", "storage_options": {"secret": "s3cr3t"}, "config": {"a": 1}}
    job = changed(fields, ["sweep.metric=loss", "sweep.space.config.opt.lr={grid: [1e-3, 2]}"])
    assert (job.sweep.count, next(job.sweep.points_after([]))) == (2, {"config.opt.lr": 0.001})

    ours = job.for_trial({"config.opt.lr": 2, "workers": 3})
    assert (ours.config, ours.workers.max, ours.sweep) == ({"a": 1, "opt": {"lr": 2}}, 3, None)
    assert ours.storage_options == {"secret": "s3cr3t"}


@pytest.mark.parametrize(
    ("kind", "key", "is_outage"),
    [
        ("ClusterLost", "workers", True),
        ("StartFailed", "config.x", True),
        ("StartFailed", "workers", False),
        ("ValueError", "config.x", False),
    ],
)
def test_an_outage_stops_the_sweep_and_uses_up_no_trial(kind, key, is_outage):
    settings, error = (
        Sweep(metric="loss", space={key: {"grid": [1, 2, 3]}}),
        Error(kind, "", "final"),
    )
    trials = [trial(1, status="FINISHED", score=1), trial(2, status="ERRORED", error=error)]
    assert outcomes.stopping_error(trials, settings) == (error if is_outage else None)
    assert outcomes.to_resume(trials, settings) == trials[1:] * is_outage
