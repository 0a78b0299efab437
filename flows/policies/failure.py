"""Decides whether to retry after an attempt or an evaluation has ended, and after what delay.

The decision is a pure function of the run's history and of the budgets in the job's `failure`.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

from relight.errors import Error
from relight.job.sections import Failure
from relight.run import restarts
from relight.run.attempt import Attempt
from relight.run.model import Evaluation, Run
from relight.runtime.controller.policies import GiveUp, Retry
from relight.wording import count

FIRST_DELAY_S = 1
MAX_DELAY_S = 60
MAX_CONTROLLER_FAILURES = 3
"""The limit on ControllerErrors if the job sets no budget, so that a lasting one ends the run."""


def decide(run: Run, failure: Failure, jitter: float) -> Retry | GiveUp:
    """Decide what follows the run's last attempt. `jitter` is a random number in [0, 1)."""
    cold = "preloaded libraries may be the cause, so every worker now starts cold"
    excused = dict.fromkeys(_failed_warm_starts(run), cold)
    # Replicas can differ in a healthy program, and only a retry shows whether the hardware was the
    # cause. So the first attempt in which they differ spends no budget.
    first = min(restarts.replicas_differed_at(run), default=0)
    for attempt in run.attempts:
        if attempt.number == first and attempt.error and not _never_retried(attempt.error, failure):
            excused[first] = "repeating the steps, to see if the ranks' difference comes back"
    counted = [a for a in run.attempts if a.number >= run.budgets_from and a.number not in excused]
    last = run.attempts[-1]
    decision = (
        Retry(0, excused[last.number])
        if last.number in excused
        else _by_budgets(run, counted, failure, jitter)
    )
    if isinstance(decision, Retry) and not restarts.may_start_again(run):
        return GiveUp(restarts.WHY_NOT)
    return decision


def _failed_warm_starts(run: Run) -> set[int]:
    """Return the numbers of the attempts whose failure may be due to preloaded libraries.

    An attempt is left out if the attempt before it had the same error.
    """
    errors = [None, *(attempt.error for attempt in run.attempts)]
    return {
        attempt.number
        for attempt, (before, error) in zip(run.attempts, pairwise(errors), strict=True)
        if attempt.outcome == "failed" and error and error.in_warm_start
        if not (before and _without_numbers(before) == _without_numbers(error))
    }


def _without_numbers(error: Error) -> str:
    return re.sub(r"\d+", "", f"{error.type}: {error.message}")


def _by_budgets(
    run: Run, counted: Sequence[Attempt], failure: Failure, jitter: float
) -> Retry | GiveUp:
    last = run.attempts[-1]
    if last.outcome == "preempted":
        return _after_preemption(counted, failure)
    if last.outcome != "failed":
        return Retry(0, f"the attempt was {last.outcome}, which is no failure")
    if last.diverged_at is not None and failure.replay_divergence:
        return _after_divergence(run, counted, failure, jitter)
    if error := last.error:
        if hopeless := _never_retried(error, failure):
            return hopeless
        if error.kind == "damage":
            return Retry(0, "the checkpoint is damaged, so the run falls back to the one before")
    return _after_failure(counted, failure, jitter)


def after_evaluation(evaluation: Evaluation, failure: Failure, jitter: float) -> Retry | GiveUp:
    """Decide what follows a failed evaluation. Its failures are counted apart from training's."""
    assert evaluation.error
    in_a_row, limit = evaluation.in_a_row, failure.max_failures_without_progress
    if hopeless := _never_retried(evaluation.error, failure):
        return hopeless
    if _exceeds(evaluation.failures, failure.max_failures):
        return _budget_spent(
            count(evaluation.failures, "failure"), "max_failures", failure.max_failures
        )
    if _exceeds(in_a_row, limit):
        what = f"{count(in_a_row, 'failure')} in a row"
        return _budget_spent(what, "max_failures_without_progress", limit)
    return Retry(_delay_s(in_a_row, jitter), f"failure {in_a_row} in a row{_limit_suffix(limit)}")


def _never_retried(error: Error, failure: Failure) -> GiveUp | None:
    if error.kind == "final":
        return GiveUp(f"a retry cannot fix this {error.type}")
    fatal = next((name for name in failure.fatal if name in (error.type, *error.bases)), None)
    return GiveUp(f"{fatal} is listed in failure.fatal") if fatal else None


def _after_divergence(
    run: Run, attempts: Sequence[Attempt], failure: Failure, jitter: float
) -> Retry | GiveUp:
    """Replay the steps that led to a NaN, or give up if the NaN came back in a replay.

    A replay repeats the steps bit for bit, so the NaN comes back unless the hardware caused it.
    """
    last = attempts[-1]
    if earlier := [each for each in run.replayed if each.number < last.number]:
        cause = (
            f"The NaN of attempt {earlier[0].number} came back when its steps were replayed, so "
            "the cause is the data or the code, and not the hardware."
        )
        return GiveUp("the NaN came back in the replay", cause)
    match _after_failure(attempts, failure, jitter):
        case Retry(delay_s):
            return Retry(
                delay_s, f"replaying up to step {last.diverged_at}, to see if the NaN comes back"
            )
        case give_up:
            return give_up


def _after_preemption(attempts: Sequence[Attempt], failure: Failure) -> Retry | GiveUp:
    seen = sum(attempt.outcome == "preempted" for attempt in attempts)
    if _exceeds(seen, failure.max_preemptions):
        return _budget_spent(count(seen, "preemption"), "max_preemptions", failure.max_preemptions)
    return Retry(0, f"preemption {seen}{_limit_suffix(failure.max_preemptions)}")


def _after_failure(attempts: Sequence[Attempt], failure: Failure, jitter: float) -> Retry | GiveUp:
    total = sum(map(_is_failure, attempts))
    if _exceeds(total, failure.max_failures):
        return _budget_spent(count(total, "failure"), "max_failures", failure.max_failures)

    in_a_row, limit = _failures_without_progress(attempts), failure.max_failures_without_progress
    what = f"{count(in_a_row, 'failure')} in a row without progress"
    if _is_controller_failure(attempts[-1]):
        mistakes = sum(map(_is_controller_failure, attempts))
        if limit is None and failure.max_failures is None and mistakes > MAX_CONTROLLER_FAILURES:
            return GiveUp(
                f"{mistakes} ControllerErrors: fix their cause, or set failure.max_failures "
                "to allow more"
            )
        if mistakes >= in_a_row:
            in_a_row = mistakes
            what = f"{count(mistakes, 'ControllerError')}, which progress does not forgive"
    if _exceeds(in_a_row, limit):
        return _budget_spent(what, "max_failures_without_progress", limit)
    return Retry(_delay_s(in_a_row, jitter), f"failure {in_a_row} in a row{_limit_suffix(limit)}")


def _failures_without_progress(attempts: Sequence[Attempt]) -> int:
    """Count the failures since the run last made progress."""
    seen = 0
    for attempt in attempts:
        seen = (0 if attempt.progressed else seen) + _is_failure(attempt)
    return seen


def _delay_s(in_a_row: int, jitter: float) -> float:
    if in_a_row <= 1:
        return 0
    return min(FIRST_DELAY_S << (in_a_row - 2), MAX_DELAY_S) * (1 - jitter / 4)


def _is_failure(attempt: Attempt) -> bool:
    return attempt.outcome == "failed" and not (attempt.error and attempt.error.kind == "damage")


def _is_controller_failure(attempt: Attempt) -> bool:
    error = attempt.error
    return attempt.outcome == "failed" and error is not None and error.kind == "controller"


def _exceeds(seen: int, limit: int | None) -> bool:
    return limit is not None and seen > limit


def _budget_spent(what: str, field: str, limit: int | None) -> GiveUp:
    return GiveUp(f"{what}, and failure.{field} allows {limit}")


def _limit_suffix(limit: int | None) -> str:
    return "" if limit is None else f", of {limit} allowed"
