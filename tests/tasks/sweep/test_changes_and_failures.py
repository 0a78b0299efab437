"""What a sweep proposes after its space has changed, and where its trials fail."""

import math

import pytest

from relight.errors import Error
from relight.job.sweep import Sweep
from relight.run.model import Trial
from relight.tasks.sweep import outcomes
from relight.tasks.sweep.search import Search


def run_sweep(settings, earlier=(), score=lambda params: 1.0, sweep_id="s"):
    """Return the trials that a sweep makes after the earlier ones. A score of None is a failure."""
    search, trials = Search(settings, sweep_id, earlier), []
    while (params := search.propose(number := len(earlier) + len(trials) + 1)) is not None:
        value = score(params)
        status = "ERRORED" if value is None else "FINISHED"
        trials.append(Trial(number=number, run_id="", params=params, status=status, score=value))
        search.tell(trials[-1])
    return trials


def grid(trials=None, **values):
    return Sweep(metric="loss", trials=trials, space={k: {"grid": v} for k, v in values.items()})


@pytest.mark.parametrize(
    ("before", "after", "points"),
    [
        (grid(a=[1, 2]), grid(a=[1, 2]), []),
        (grid(a=[1, 2]), grid(a=[0, 1, 2]), [(0,)]),
        (grid(a=[1, 2]), grid(a=[3, 4]), [(3,), (4,)]),
        (grid(a=[1, 2, 3]), grid(a=[3, 9]), [(9,)]),
        (grid(a=[1, 2]), grid(a=[2, 1, 1, True]), [(1,), (True,)]),
        (grid(a=[1, 2], b=[5]), grid(b=[5, 6], a=[1, 2]), [(6, 1), (6, 2)]),
        (grid(a=[1, 2]), grid(a=[1], b=[5, 6]), [(1, 5), (1, 6)]),
        (grid(2, a=[1, 2, 3, 4]), grid(3, a=[4, 3, 2, 1]), [(4,), (3,)]),
    ],
)
def test_a_resume_runs_just_the_points_that_are_missing(before, after, points):
    earlier = run_sweep(before)
    later = run_sweep(after, earlier)
    assert [tuple(trial.params.values()) for trial in later] == points
    assert run_sweep(after, earlier + later) == []


def test_a_new_range_adds_no_trial_and_a_new_grid_value_gets_its_turn():
    def settings(low, values, trials):
        space = {"x": {"uniform": [low, low + 1]}, "a": {"grid": values}}
        return Sweep(metric="loss", space=space, trials=trials)

    earlier = run_sweep(settings(0, [1, 2], 4))
    assert run_sweep(settings(5, [1, 2], 4), earlier) == []
    later = run_sweep(settings(5, [1, 2, 3], 7), earlier)
    assert [trial.params["a"] for trial in later] == [3, 3, 1]
    assert all(5 <= trial.params["x"] <= 6 for trial in later)


def test_values_that_stopped_the_sweep_are_not_tried_again_once_they_are_taken_out():
    error = Error("KeyError", "no such model")
    failed = [
        Trial(number=n, run_id="", params={"a": n}, status="ERRORED", error=error)
        for n in (1, 2, 3)
    ]
    assert outcomes.stopping_error(failed, grid(a=[1, 2, 3, 4])) == error
    assert outcomes.stopping_error(failed, grid(a=[4, 5, 6])) is None
    assert outcomes.to_resume(failed, grid(a=[4, 5, 6])) == []


@pytest.mark.parametrize(
    ("dimension", "place"),
    [
        ({"loguniform": [1e-5, 10]}, lambda rate: (math.log10(rate) + 5) / 6),
        ({"uniform": [0, 1]}, lambda x: 1 - x),
        ({"int": [1, 60]}, lambda n: n / 60),
    ],
)
def test_fewer_trials_fail_than_with_random_draws_though_the_best_lie_at_the_edge(dimension, place):
    """The last sixth of the range fails, and the score improves all the way up to it."""

    def score(params):
        return -place(params["x"]) if place(params["x"]) <= 5 / 6 else None

    settings = Sweep(metric="loss", space={"x": dimension}, trials=24)
    sweeps = [run_sweep(settings, score=score, sweep_id=f"s{n}") for n in range(8)]
    scores = [trial.score for trials in sweeps for trial in trials]
    assert 0 < scores.count(None) <= len(scores) / 6
    assert all(min(trial.score or 0 for trial in trials) < -0.7 for trials in sweeps)


def test_failures_of_one_parameter_do_not_keep_another_from_its_best_value():
    def score(params):
        return None if params["lr"] > 0.03 else -params["x"]

    space = {"lr": {"loguniform": [1e-4, 0.1]}, "x": {"uniform": [0, 1]}}
    settings = Sweep(metric="loss", space=space, trials=18)
    sweeps = [run_sweep(settings, score=score, sweep_id=f"s{n}") for n in range(30)]
    scores = [trial.score for trials in sweeps for trial in trials]
    assert 0 < scores.count(None) <= len(scores) / 6
    assert all(min(trial.score or 0 for trial in trials) < -0.8 for trials in sweeps)
