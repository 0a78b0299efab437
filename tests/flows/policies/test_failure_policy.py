import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relight.errors import Error
from relight.flows.policies.failure import GiveUp, Retry, decide
from relight.job.sections import Failure
from tests.flows.policies.histories import failed, run_of

NO_LIMIT = Failure(max_failures_without_progress=None)
NO_RETRY = Failure(max_failures=0, max_failures_without_progress=0)


def survived(attempt, failure):
    """How many such attempts in a row are retried, up to 20."""
    decisions = (decide(run_of(*[attempt] * (n + 1)), failure, 0) for n in range(20))
    return next((n for n, decision in enumerate(decisions) if isinstance(decision, GiveUp)), 20)


@pytest.mark.parametrize(
    ("attempt", "failure", "retries"),
    [
        (failed(), Failure(), 2),
        (failed(), NO_LIMIT, 20),
        (failed(), Failure(max_failures=0), 0),
        (failed(progressed=True), Failure(), 20),
        (failed(progressed=True), Failure(max_failures=5), 5),
        (failed("controller", progressed=True), Failure(), 2),
        (failed("controller", progressed=True), NO_LIMIT, 3),
        (failed("controller"), Failure(max_failures=7, max_failures_without_progress=None), 7),
        (failed("final"), NO_LIMIT, 0),
        (failed("damage"), NO_RETRY, 20),
        ({"outcome": "resized"}, NO_RETRY, 20),
        ({"outcome": "preempted"}, NO_RETRY, 20),
        ({"outcome": "preempted"}, Failure(max_preemptions=4), 4),
    ],
)
def test_a_budget_of_n_survives_n(attempt, failure, retries):
    assert survived(attempt, failure) == retries


@pytest.mark.parametrize("name", ["KeyError", "LookupError", "builtins.KeyError"])
def test_fatal_matches_a_class_or_its_bases(name):
    run = run_of(failed(error=Error.of(KeyError("x"))))
    assert decide(run, Failure(fatal=[name]), 0) == GiveUp(f"{name} is listed in failure.fatal")
    assert isinstance(decide(run, Failure(fatal=["ValueError"]), 0), Retry)


@pytest.mark.parametrize(
    ("attempt", "field"),
    [
        (failed(), "max_failures"),
        (failed(), "max_failures_without_progress"),
        ({"outcome": "preempted"}, "max_preemptions"),
    ],
)
def test_giving_up_names_the_field_to_change(attempt, field):
    assert f"failure.{field} " in decide(run_of(attempt), Failure(**{field: 0}), 0).reason


def test_the_first_retry_is_immediate_and_then_the_delay_doubles_up_to_a_cap():
    delays = [decide(run_of(*[failed()] * n), NO_LIMIT, 0).delay_s for n in [*range(1, 10), 2000]]
    assert delays == [0, 1, 2, 4, 8, 16, 32, 60, 60, 60]
    assert 45 <= decide(run_of(*[failed()] * 9), NO_LIMIT, 0.99).delay_s < 60


@pytest.mark.parametrize("outcome", ["preempted", "resized", "lost"])
def test_progress_in_any_attempt_forgives_the_failures_before_it(outcome):
    run = run_of(failed(), failed(), {"outcome": outcome, "progressed": True}, failed())
    assert decide(run, Failure(), 0.5).delay_s == 0


def test_a_resume_renews_the_budgets():
    assert isinstance(decide(run_of(*[failed()] * 4, budgets_from=4), Failure(), 0), Retry)


FREE = [{"outcome": o} for o in ("lost", "cancelled", "resized", "preempted")] + [failed("damage")]
COSTLY = [failed(), failed(progressed=True), failed("controller"), failed("lost")]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(FREE + COSTLY), max_size=8), st.sampled_from(COSTLY))
def test_attempts_that_are_no_failures_change_no_decision(history, last):
    failure = Failure(max_failures=4)
    costly = [attempt for attempt in history if attempt in COSTLY]
    assert decide(run_of(*history, last), failure, 0) == decide(run_of(*costly, last), failure, 0)
