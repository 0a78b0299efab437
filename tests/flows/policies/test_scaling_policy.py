from itertools import product

import pytest

from relight.errors import Error
from relight.flows.policies.scaling import avoided_nodes, cannot_start, should_grow, size_for
from relight.job.sections import Workers
from relight.run.attempt import Pace
from relight.runtime.controller.policies import StartFailure
from tests.flows.policies.histories import at, failed, run_of

ADVICE = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."


def test_the_size_is_the_largest_allowed_one_that_fits():
    for low, high, multiple, capacity in product((1, 2, 5), (6, 8), (1, 2, 3), range(11)):
        workers = Workers(min=low, max=high, multiple_of=multiple)
        fitting = [size for size in workers.sizes if size <= capacity]
        assert size_for(workers, capacity) == max(fitting, default=None)


def test_the_group_grows_only_to_a_larger_size_and_on_settled_capacity():
    workers = Workers(min=2, max=6, multiple_of=2, settle_s=10)
    assert should_grow(workers, size=2, capacity=4, unchanged_s=10)
    assert not should_grow(workers, size=2, capacity=4, unchanged_s=9)
    assert not should_grow(workers, size=2, capacity=3, unchanged_s=99)
    assert not should_grow(workers, size=6, capacity=9, unchanged_s=99)


@pytest.mark.parametrize(("strikes", "avoided_s"), [(2, 30), (3, 60), (4, 120), (2000, 1800)])
def test_a_node_is_avoided_for_a_doubling_while(strikes, avoided_s):
    run = run_of(*[failed("lost")] * strikes)
    assert avoided_nodes(run, at(avoided_s - 1)) == {"a"}
    assert avoided_nodes(run, at(avoided_s)) == set()


def test_one_strike_is_bad_luck():
    assert avoided_nodes(run_of(failed("lost")), at(0)) == set()


@pytest.mark.parametrize(
    ("kind", "type", "message", "blamed"),
    [
        ("stall", "Stalled", "", True),
        ("exit", "TrainerKilled", "SIGSEGV", True),
        ("exit", "TrainerExited", "code 3", False),
        ("exception", "RuntimeError", f"CUDA error: uncorrectable ECC error{ADVICE}", True),
        ("exception", "RuntimeError", "CUDA error: out of memory", False),
        ("exception", "RuntimeError", "CUDA error: device-side assert triggered", False),
        ("exception", "AcceleratorError", "CUDA error: an illegal memory access was found", False),
        ("exception", "RuntimeError", "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when", False),
        ("exception", "RuntimeError", "CUDA error: unspecified launch failure", False),
        ("exception", "RuntimeError", "CUDA error: system not yet initialized", True),
        ("exception", "RuntimeError", "No CUDA GPUs are available", True),
        ("exception", "DeviceFailed", "while model was loaded: CUDA error: launch failure", True),
        ("exception", "ValueError", "bad batch", False),
        ("collective", "RuntimeError", "Connection reset by peer", False),
    ],
)
def test_only_the_machines_own_faults_count(kind, type, message, blamed):
    attempt = failed(error=Error(type, message, kind, node="a"))
    assert bool(avoided_nodes(run_of(attempt, attempt), at(0))) == blamed


def test_an_announced_eviction_never_counts():
    assert avoided_nodes(run_of(*[failed("lost", outcome="preempted")] * 5), at(0)) == set()


@pytest.mark.parametrize(
    ("node", "trained_s", "avoided"), [("a", 600, False), ("a", 5, True), ("b", 600, True)]
)
def test_long_good_service_clears_a_nodes_record(node, trained_s, avoided):
    pace = Pace(first_step=1, first_at=at(0), last_step=9, last_at=at(trained_s))
    good = {"outcome": "resized", "nodes": (node,), "pace": pace}
    assert bool(avoided_nodes(run_of(failed("lost"), good, failed("lost")), at(0))) == avoided


def test_a_node_whose_workers_cannot_start_is_left_out_for_longer_each_time():
    def left_out_s(refusals, losses):
        failures = [
            StartFailure(0, "", is_loss) for is_loss in [False] * refusals + [True] * losses
        ]
        return sum(cannot_start(failures, at) for at in range(4000))

    assert [left_out_s(n, 0) for n in (0, 1, 2, 20)] == [0, 30, 60, 1800]
    assert [left_out_s(0, n) for n in (3, 4)] == [0, 30]
