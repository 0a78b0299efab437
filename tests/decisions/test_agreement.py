"""The step at which all ranks save."""

from hypothesis import given, settings
from hypothesis import strategies as st

from relight.tasks.agreement import Agreement
from relight.tasks.worker.messages import Hold, Release


@settings(derandomize=True, deadline=None)
@given(st.lists(st.none() | st.integers(0, 99), min_size=1, max_size=6), st.randoms())
def test_the_step_is_above_all_that_any_rank_has_passed(passed, chance):
    told = []
    agreement = Agreement(len(passed), told.append)
    agreement.order_save(stop=False)
    for rank in chance.sample(range(len(passed)), len(passed)):
        assert told == [Hold()]
        agreement.held(rank, passed[rank])

    highest = max((step for step in passed if step is not None), default=-1)
    assert told == [Hold(), Release(highest + 1, stop=False)]


def test_a_rank_that_answers_and_is_then_lost_does_not_speak_for_another():
    told = []
    agreement = Agreement(2, told.append)
    agreement.order_save(stop=True)
    agreement.held(0, 4)
    agreement.lose(0)
    assert told == [Hold()]

    agreement.held(1, 9)
    assert told == [Hold(), Release(10, stop=True)]


def test_a_lost_rank_is_not_waited_for_now_or_later():
    told = []
    agreement = Agreement(2, told.append)
    agreement.order_save(stop=False)
    agreement.held(0, 4)
    agreement.lose(1)
    agreement.order_save(stop=True)
    agreement.held(0, 7)

    assert told == [Hold(), Release(5, stop=False), Hold(), Release(8, stop=True)]
