"""One value from every rank, or an error that says who skipped the save."""

import pytest

from relight.errors import ControllerError
from relight.runtime.controller.step_barrier import Gather
from relight.runtime.protocol.messages import Gathering, Status


def test_the_values_come_in_the_order_of_the_ranks_once_the_last_is_there():
    gather = Gather(3)
    for step in (1, 2):
        assert gather.join(2, Gathering(step, b"c"), 0) is None
        assert gather.join(0, Gathering(step, b"a"), 0) is None
        assert gather.missing == {1}
        assert gather.join(1, Gathering(step, b"a"), 0) == (b"a", b"a", b"c")
        assert gather.missing == set()


def test_a_rank_that_is_only_slow_is_waited_for():
    gather = Gather(2)
    gather.join(0, Gathering(5, b""), 0)
    gather.check({0: Status(begun_step=5), 1: Status(begun_step=5)}, returned=())
    assert gather.missing == {1}


@pytest.mark.parametrize(("begun_step", "returned"), [(6, ()), (5, (1,))])
def test_a_rank_that_went_on_or_returned_is_named(begun_step, returned):
    gather = Gather(2)
    gather.join(0, Gathering(5, b""), 0)
    with pytest.raises(ControllerError, match=r"rank 0 called state\.save at step 5, and rank 1"):
        gather.check({1: Status(begun_step=begun_step)}, returned)


def test_saves_of_different_steps_are_never_joined():
    gather = Gather(2)
    gather.join(0, Gathering(5, b""), 0)
    assert gather.join(1, Gathering(6, b""), 0) is None
