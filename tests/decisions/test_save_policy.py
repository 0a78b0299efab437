from itertools import product

import pytest

from relight.flows.save_policy import interval_s
from tests.decisions.histories import at, failed, run_of

RUNNING = {"ended_at": None}


def test_the_first_save_comes_early_so_that_its_cost_is_known():
    assert interval_s(run_of(RUNNING), at(0), None) == 3


def test_the_interval_follows_young_and_daly():
    assert interval_s(run_of(RUNNING), at(19_940), 1) == pytest.approx(200)


def test_failures_shorten_the_interval_and_announced_evictions_do_not():
    def after(attempt):
        return interval_s(run_of(*[attempt] * 3, RUNNING), at(19_940), 1)

    assert after(failed()) == after({"outcome": "lost"}) == pytest.approx(100)
    assert after({"outcome": "preempted"}) == pytest.approx(200)


def test_the_bounds_hold_for_any_cost_and_history():
    for cost_s, age_s, failures in product((0, 1e-4, 0.3, 11, 500), (-5, 0, 1e3, 1e8), (0, 50)):
        interval = interval_s(run_of(*[failed()] * failures, RUNNING), at(age_s), cost_s)
        assert 1 <= interval <= max(600, 50 * cost_s)
        assert cost_s / (interval + cost_s) < 0.02
