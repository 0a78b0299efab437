"""What a difference between DDP's replicas costs of a run's budget."""

from relight.errors import Error, ReplicaCorrupted
from relight.flows.policies.failure import decide
from relight.job.sections import Failure
from relight.runtime.controller.policies import GiveUp, Retry
from tests.flows.policies.histories import failed, run_of

DIFFERED = {"outcome": "failed", "error": Error.of(ReplicaCorrupted("rank 0 differed"))}


def test_only_the_first_difference_is_retried_for_free():
    assert isinstance(decide(run_of(DIFFERED), Failure(max_failures=0), 0), Retry)
    assert isinstance(decide(run_of(failed(), DIFFERED), Failure(max_failures=1), 0), Retry)
    assert isinstance(decide(run_of(DIFFERED, failed()), Failure(max_failures=1), 0), Retry)
    assert isinstance(decide(run_of(DIFFERED, DIFFERED), Failure(max_failures=0), 0), GiveUp)


def test_a_job_can_make_it_fatal():
    assert isinstance(decide(run_of(DIFFERED), Failure(fatal=["ReplicasDiffer"]), 0), GiveUp)
