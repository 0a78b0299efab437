"""The step at which all ranks save."""

from hypothesis import given, settings
from hypothesis import strategies as st

from relight.runtime.controller.step_barrier import StepBarrier
from relight.runtime.protocol.messages import Action, Hold, Release


@settings(derandomize=True, deadline=None)
@given(st.lists(st.none() | st.integers(0, 99), min_size=1, max_size=6), st.randoms())
def test_the_step_is_above_all_that_any_rank_has_passed(passed, chance):
    told = []
    barrier = StepBarrier(len(passed), told.append)
    barrier.order(Action.SAVE)
    for rank in chance.sample(range(len(passed)), len(passed)):
        assert told == [Hold()]
        barrier.held(rank, passed[rank])

    highest = max((step for step in passed if step is not None), default=-1)
    assert told == [Hold(), Release(highest + 1, Action.SAVE)]


def test_a_rank_that_answers_and_is_then_lost_does_not_speak_for_another():
    told = []
    barrier = StepBarrier(2, told.append)
    barrier.order(Action.SAVE_AND_STOP)
    barrier.held(0, 4)
    barrier.lose(0)
    assert told == [Hold()]

    barrier.held(1, 9)
    assert told == [Hold(), Release(10, Action.SAVE_AND_STOP)]


def test_a_lost_rank_is_not_waited_for_now_or_later():
    told = []
    barrier = StepBarrier(2, told.append)
    barrier.order(Action.SAVE)
    barrier.held(0, 4)
    barrier.lose(1)
    barrier.order(Action.SAVE_AND_STOP)
    barrier.held(0, 7)

    assert told == [Hold(), Release(5, Action.SAVE), Hold(), Release(8, Action.SAVE_AND_STOP)]
