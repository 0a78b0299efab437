"""The simulation's promises catch a bug that is planted in the evaluation's machine."""

import pytest

from relight.runtime.controller import evaluation as ev
from tests.runtime.controller.simulation import simulate

BLAME, WAIT = ev.Blaming.on_tick, ev.Idle.on_tick


def blame_the_call_for_an_eviction(state, machine, tick):
    return BLAME(state, machine, tick._replace(has_notice=False, is_connected=True))


def end_with_training(state, machine, tick):
    return ev.Ended() if tick.training == "over" else WAIT(state, machine, tick)


def wait_for_no_files(state, machine, tick):
    return ev._conclude(machine, state.subject, state.result)


def wait_for_a_frozen_worker(state, machine, tick):
    state.deadline = float("inf")


@pytest.mark.parametrize(
    ("state", "bug", "broken"),
    [
        (ev.Blaming, blame_the_call_for_an_eviction, "was not the call's own"),
        (ev.Idle, end_with_training, "has no score|no baseline"),
        (ev.StoringOutputs, wait_for_no_files, "files are lost"),
        (ev.Stopping, wait_for_a_frozen_worker, "waits for ever"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, state, bug, broken):
    monkeypatch.setattr(state, "on_tick", bug)
    with pytest.raises(AssertionError, match=broken):
        simulate(range(20_000))
