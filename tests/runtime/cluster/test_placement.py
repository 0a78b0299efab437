from collections import Counter
from itertools import groupby, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relight.runtime.cluster.group.placement import Node, capacity, place, shortage

CPU, GPU = {"CPU": 1}, {"CPU": 1, "GPU": 1}
quick = settings(derandomize=True, deadline=None, max_examples=150)


def node(id, kept=0, **resources):
    return Node(id, resources, resources, kept)


a_demand = st.fixed_dictionaries(
    {"CPU": st.sampled_from([0.5, 1, 2, 3])},
    optional={"GPU": st.sampled_from([1, 2]), "disk": st.just(1)},
)
a_shape = st.fixed_dictionaries(
    {"CPU": st.integers(1, 8), "GPU": st.sampled_from([0, 2, 4]), "disk": st.integers(0, 3)}
)
clusters = st.lists(st.tuples(a_shape, st.integers(0, 2)), min_size=1, max_size=4).map(
    lambda shapes: [node(f"n{i}", kept, **shape) for i, (shape, kept) in enumerate(shapes)]
)
mixed_demands = st.lists(a_demand, min_size=1, max_size=5)


def fits(plan, demands, nodes):
    return all(
        sum(d.get(name, 0) for d, id in zip(demands, plan, strict=True) if id == node.id) <= free
        for node in nodes
        for name, free in node.free.items()
    )


def every_plan(demands, nodes):
    plans = product([node.id for node in nodes], repeat=len(demands))
    return [plan for plan in plans if fits(plan, demands, nodes)]


def is_contiguous(plan):
    return len(list(groupby(plan))) == len(set(plan))


@quick
@given(mixed_demands, clusters)
def test_a_plan_is_found_whenever_brute_force_finds_one(demands, nodes):
    plans, plan = every_plan(demands, nodes), place(demands, nodes)
    assert plan in (plans or [None])
    assert place(demands, nodes[::-1]) == plan
    if any(map(is_contiguous, plans)):
        assert is_contiguous(plan)


@quick
@given(mixed_demands, clusters)
def test_capacity_is_the_longest_prefix_that_brute_force_can_place(demands, nodes):
    sizes = range(len(demands) + 1)
    assert capacity(demands, nodes) == max(n for n in sizes if every_plan(demands[:n], nodes))


@quick
@given(st.integers(1, 5), st.lists(st.tuples(st.integers(1, 5), st.integers(0, 2)), max_size=4))
def test_equal_workers_reuse_the_most_workers_on_the_fewest_nodes(workers, shapes):
    nodes = [node(f"n{i}", kept, CPU=cpus) for i, (cpus, kept) in enumerate(shapes)]

    def cost(plan):
        return plan and (-sum(min(n.kept, plan.count(n.id)) for n in nodes), len(set(plan)))

    best = min(map(cost, every_plan([CPU] * workers, nodes)), default=None)
    assert cost(place([CPU] * workers, nodes)) == best


def test_workers_that_need_no_gpu_stay_off_gpu_nodes():
    nodes = [node("gpu", CPU=8, GPU=1), node("x", CPU=1), node("y", CPU=1)]
    assert place([CPU] * 2, nodes) == ("x", "y")


def test_the_node_that_matches_the_demand_is_preferred():
    assert place([GPU], [node("a", CPU=1, GPU=1, disk=1), node("b", CPU=9, GPU=9)]) == ("b",)


def test_a_complex_rank_gets_its_node_before_plain_ranks_fill_it():
    nodes = [node("a", kept=2, CPU=2, GPU=1), node("b", CPU=1)]
    assert place([CPU, CPU, GPU], nodes) == ("b", "a", "a")


@pytest.mark.parametrize(
    ("share", "free", "workers"), [(0.6, 2, 2), (0.6, 3, 3), (0.1, 1, 10), (1, 1.9, 1), (2, 5, 2)]
)
def test_a_share_of_a_gpu_comes_from_one_device(share, free, workers):
    assert capacity([{"GPU": share}] * 20, [node("a", GPU=free)]) == workers


@pytest.mark.parametrize("large_rank", [0, 497, 999])
def test_a_thousand_workers_are_contiguous_around_a_large_rank(large_rank):
    demands = [{"CPU": 4, "GPU": 1}] * 1000
    demands[large_rank] = {"CPU": 4, "GPU": 1, "disk": 1}
    nodes = [node(f"n{i}", CPU=32, GPU=6, disk=int(i == 7)) for i in range(200)]
    plan = place(demands, nodes)
    assert is_contiguous(plan)
    assert plan[large_rank] == "n7"
    assert max(Counter(plan).values()) == 6


@pytest.mark.parametrize(
    ("demands", "phrase"),
    [
        ([{"CPU": 1, "TPU": 1}], "no node has any TPU"),
        ([{"CPU": 4}], "no node has 4 CPU (the largest has 3 CPU)"),
        ([CPU] * 7, "7 CPU needed, 6 CPU free"),
        ([{"memory": 2**30}] * 3, "3 GiB of memory needed, 2 GiB of memory free"),
        ([{"CPU": 2}] * 3, "2 of 3 workers fit: no node has 2 CPU left in one piece"),
    ],
)
def test_a_shortage_names_the_resource(demands, phrase):
    assert shortage(demands, [node(id, CPU=3, memory=2**30) for id in "ab"]) == phrase


def test_per_node_puts_just_that_many_on_each_node_that_is_used():
    nodes = [Node(id, {"CPU": n}, {"CPU": n}) for id, n in (("a", 8), ("b", 1), ("c", 3))]
    demands = [{"CPU": 1}] * 6

    assert place(demands[:4], nodes, per_node=2) == ("a", "a", "c", "c")
    assert (place(demands, nodes, per_node=2), capacity(demands, nodes, per_node=2)) == (None, 4)
    assert shortage(demands, nodes, per_node=2) == "2 of 3 nodes have room for 2 each"
