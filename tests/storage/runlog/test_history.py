"""How a run is rebuilt from its records, and the figures that it derives from them."""

from datetime import UTC, datetime, timedelta

import pytest

from relight.run import history
from relight.run.attempt import Pace, Progress
from relight.run.model import Commit, OwnerInfo, Pulse, Run, Status
from relight.run.records import (
    AttemptEnded,
    AttemptStarted,
    Claimed,
    Committed,
    Damaged,
    Ended,
    Entry,
    Record,
    Rewound,
)
from tests.storage.owners import steps

T0 = datetime(2026, 1, 1, tzinfo=UTC)


def replay(*records: Record) -> Run:
    run = Run(run_id="run")
    for record in records:
        run = history.apply(run, Entry(term=0, nonce="", at=T0, record=record))
    return run


def claim(flow="train", **fields) -> Claimed:
    return Claimed(owner=OwnerInfo(host="here", pid=1, flow=flow), **fields)


def start(number: int, from_step: int = 0) -> AttemptStarted:
    return AttemptStarted(number=number, workers=2, from_step=from_step)


def commit(step: int, attempt: int = 1) -> Committed:
    return Committed(commit=Commit(step=step, attempt=attempt, url="s3://elsewhere"))


def pace(first: int, last: int, first_at_s: float, saving_s: float = 0) -> Progress:
    """Steps of one second each."""
    first_at = T0 + timedelta(seconds=first_at_s)
    last_at = first_at + timedelta(seconds=last - first + saving_s)
    fields = {"first_at": first_at, "last_at": last_at, "saving_s": saving_s}
    return Progress(pace=Pace(first_step=first, last_step=last, **fields))


def ran(number: int, first: int, last: int, first_at_s: float, saving_s: float = 0) -> list[Record]:
    ended = AttemptEnded(outcome="failed", progress=pace(first, last, first_at_s, saving_s))
    return [start(number, first - 1), ended]


def test_only_a_changed_job_is_a_new_version_and_the_name_and_baseline_stay():
    run = replay(
        claim(job={"name": "net"}, baseline_version=3),
        start(1),
        claim(),
        claim(job={"name": "renamed"}, baseline_version=4),
        start(2),
    )
    assert [attempt.job_version for attempt in run.attempts] == [1, 2]
    assert (run.name, run.baseline_version, run.term, run.log_length) == ("net", 3, 3, 5)


def test_a_takeover_loses_the_open_attempt_and_keeps_the_budgets():
    run = replay(claim(), *ran(1, 1, 5, 1), start(2), claim())
    assert [attempt.outcome for attempt in run.attempts] == ["failed", "lost"]
    assert (run.attempts[1].error.kind, run.budgets_from) == ("owner", 1)


@pytest.mark.parametrize(
    ("status", "flow", "budgets_from"),
    [
        ("ERRORED", "train", 2),
        ("ABORTED", "train", 2),
        ("CRASHED", "train", 1),
        ("ERRORED", "other", 1),
    ],
)
def test_budgets_are_renewed_by_resuming_an_ended_run_only(status, flow, budgets_from):
    run = replay(claim(), *ran(1, 1, 5, 1), Ended(status=status), claim(flow))
    assert (run.budgets_from, run.status, run.ended_at) == (budgets_from, Status.RUNNING, None)


def test_recoveries_are_counted_until_there_is_progress():
    recovery = [claim("other"), Ended(status=Status.CRASHED, recovering=True), claim()]
    crashing = [claim(), start(1), commit(10), *recovery, *recovery, start(2, 10), commit(10, 2)]
    assert (replay(*crashing).recoveries, replay(*crashing).attempts[-1].progressed) == (2, False)
    moved_on = replay(*crashing, commit(11, 2))
    assert (moved_on.recoveries, moved_on.attempts[-1].progressed) == (0, True)


def test_a_damaged_checkpoint_is_checked_again_by_the_next_owner_that_trains():
    damaged = [claim(), commit(10), commit(20), Damaged(commit=2, problem="short")]
    assert steps(replay(*damaged)) == steps(replay(*damaged, claim("other"))) == [10]
    assert steps(replay(*damaged, claim())) == [10, 20]
    assert steps(replay(*damaged, commit(15), claim())) == [10, 15]


def test_a_rewind_sets_later_checkpoints_aside_and_can_be_undone():
    rewound = [claim(), commit(10), commit(20), commit(30), Rewound(step=10), claim()]
    run = replay(*rewound)
    assert (steps(run), run.highest_step) == ([10], 10)
    assert [(a.commit.step, a.reason) for a in run.set_aside] == [(20, "rewound"), (30, "rewound")]
    assert steps(replay(*rewound, commit(15), Rewound(step=20))) == [10, 15, 20]


def test_a_pulse_counts_for_the_open_attempt_only():
    pulse = Pulse(attempt=1, progress=pace(1, 7, 1))
    assert history.with_pulse(replay(claim(), start(1)), pulse).step == 7
    assert history.with_pulse(replay(claim(), *ran(1, 1, 9, 1)), pulse).step == 9
    assert history.with_pulse(replay(claim(), *ran(1, 1, 9, 1), start(2, 5)), pulse).step == 5


def test_a_lapsed_run_reads_as_crashed_at_its_last_progress():
    run = history.with_pulse(replay(claim(), start(1)), Pulse(attempt=1, progress=pace(1, 7, 1)))
    lapsed = history.lapsed(run)
    assert (lapsed.status, lapsed.attempts[0].outcome) == (Status.CRASHED, "lost")
    assert lapsed.attempts[0].ended_at == run.last_progress_at == T0 + timedelta(seconds=7)


@pytest.mark.parametrize(
    ("records", "goodput"),
    [
        ([start(1)], None),
        (ran(1, 1, 1, 1), None),
        (ran(1, 1, 100, 1), 1),
        (ran(1, 1, 75, 1, saving_s=25), 0.75),
        ([*ran(1, 1, 40, 1), *ran(2, 41, 80, 61)], 0.8),  # 20 s to restart
        ([*ran(1, 1, 50, 1), *ran(2, 41, 90, 51)], 0.9),  # 10 steps done again
        ([*ran(1, 1, 50, 1), *ran(2, 51, 60, 51), *ran(3, 21, 60, 61)], 0.6),  # a fallback
    ],
)
def test_goodput_is_the_share_of_time_on_steps_that_were_kept(records, goodput):
    assert replay(claim(), *records).goodput == goodput
