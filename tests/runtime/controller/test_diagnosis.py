import pytest

from relight.runtime.controller.diagnosis import late_ranks, odd_rank, silence
from relight.runtime.protocol.messages import Stack, Status


@pytest.mark.parametrize(
    ("quiet_s", "step_s", "timeout_s", "said"),
    [
        (29, 0.1, 1800, None),
        (31, 0.1, 1800, "retries after 1800 s"),
        (100, 60, 1800, None),
        (301, 60, 1800, "retries after 1800 s"),
        (6, 0.1, 10, "retries after 10 s"),
        (31, 0.1, None, "no failure.stall_timeout_s"),
    ],
)
def test_a_silence_is_named_once_it_is_unusual(quiet_s, step_s, timeout_s, said):
    wait = silence(quiet_s, step_s, timeout_s)
    assert said in wait if said else wait is None


@pytest.mark.parametrize(
    ("begun", "late"),
    [
        ([{"all": 7}, {"all": 7}], []),
        ([{"all": 7}, {"all": 6}, {"all": 9}], [1]),
        ([{"all": 7}, None], []),
        # Rank 1 has not reached the one of all, since it waits for rank 2 in that of a pair.
        ([{"all": 7}, {"all": 6, "pair": 3}, {"all": 6, "pair": 2}], [2]),
    ],
)
def test_the_late_rank_is_the_one_that_is_behind_and_waits_for_nobody(begun, late):
    statuses = {rank: Status(collectives=counts) for rank, counts in enumerate(begun)}
    assert late_ranks(statuses) == late


def test_a_late_rank_is_blamed_though_no_stack_is_in_a_collective():
    stacks = {rank: Stack(f'  File "train.py", line {rank} in train', False) for rank in (0, 1)}
    assert (odd_rank(stacks, late=[]), odd_rank(stacks, late=[1])) == (None, 1)
