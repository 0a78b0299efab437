"""The ranks meet before a pass over a split dataset, and one that cannot come is named."""

import pytest

from relight.errors import ControllerError
from relight.runtime.controller.step_barrier import Gather
from relight.runtime.protocol.messages import Gathering, Status

TO_VALIDATE = Gathering(4, b"", "val")


def test_a_pass_begins_once_a_slow_rank_has_come():
    gather = Gather(2)
    assert gather.join(0, TO_VALIDATE, 0) is None
    gather.check({1: Status(attempt=1, begun_step=4)}, returned=[])
    assert gather.join(1, TO_VALIDATE, 0) == (b"", b"")


@pytest.mark.parametrize(
    ("waits_for", "begun_step", "returned"),
    [
        (Gathering(4, b"", "train"), 4, []),
        (Gathering(4, b"its state"), 4, []),
        (None, 5, []),
        (None, 4, [1]),
    ],
    ids=["reads another dataset", "saves", "trains on", "has returned"],
)
def test_a_rank_that_skips_the_pass_is_an_error_that_names_split(waits_for, begun_step, returned):
    gather = Gather(2)
    gather.join(0, TO_VALIDATE, 0)
    assert not (waits_for and gather.join(1, waits_for, 0))
    with pytest.raises(ControllerError, match=r"rank 0 began to read dataset 'val', and rank 1 "):
        gather.check({1: Status(attempt=1, begun_step=begun_step)}, returned)
    assert "datasets.val.split=false" in str(gather.skipped_by([1]))
