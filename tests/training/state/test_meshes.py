"""Every kind of mesh resumes under State, on the same mesh and on others."""

import json
import logging
import re
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import relight
from relight.errors import ControllerError
from relight.training.session import Context, current, install
from tests.training.meshes import MESHES, Container, Holder, mesh_of, train
from tests.training.ranks import FolderSession, Stopped, on_ranks, saved_steps

EXPECTED_WARNING = "relight: a crash will cost the steps since the last snapshot"


@dataclass
class MeshSession(FolderSession):
    """Also records each step and takes a snapshot, as a trainer does."""

    snapshot_at: int | None = None
    rescues = compares_replicas = True

    def should_save(self, step):
        self.step = step
        return super().should_save(step)

    def is_snapshot_due(self):
        return self.step == self.snapshot_at

    def snapshot(self, files, step, upload, cost_s):
        self.save(files, step, {}, sharded=True)
        raise Stopped


def run(function, folder, **options):
    """One attempt on the ranks that are running. Gives its result, and what it complained of."""
    outer, log = current(), BufferingHandler(100)
    context = Context(rank=dist.get_rank(), world_size=dist.get_world_size())
    dist.barrier()
    install(session := MeshSession(folder, context, **options))
    dist.barrier()
    logging.getLogger("relight").addHandler(log)
    try:
        result = function()
    except Stopped:
        result = None
    except ControllerError as error:
        result = str(error)
    finally:
        logging.getLogger("relight").removeHandler(log)
        install(outer)
    warnings = [each.getMessage() for each in log.buffer]
    return result, session.problems + [w for w in warnings if not w.startswith(EXPECTED_WARNING)]


def broken_and_unbroken(folder, meshes):
    found = {}
    for name, options in meshes.items():
        function = partial(train, dropout=0.2, **options)
        stops = {"snapshot_at": 1}, {"stop_at": 2}, {}
        found[name] = [run(function, folder / name, **stop) for stop in stops]
        found[name].append(run(function, folder / f"{name}, unbroken"))
    return found


def kind_of(options):
    return next((kind for kind in ("pp", "tp") if kind in options), "dp")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dp", "tp", "pp"])
def test_every_mesh_resumes_bit_for_bit_from_a_snapshot_and_from_storage(tmp_path, kind):
    meshes = {name: options for name, options in MESHES.items() if kind_of(options) == kind}
    function = partial(broken_and_unbroken, tmp_path, meshes)
    for found in on_ranks(function, tmp_path, 4, deadline_s=300):
        for name, (first, second, resumed, unbroken) in found.items():
            assert first == second == (None, []), name
            assert resumed == unbroken == (dict(unbroken[0]), []), name


ZERO, STAGES = {"wrap": "ddp", "optimizer": "zero"}, {"pp": 2, "keys": "alike"}
CONTAINER, HOLDER, SGD = ({"optimizer": kind} for kind in (Container, Holder, "sgd"))
CHANGES = {
    # The first two steps are on four ranks, and the third is on two.
    "tensors": ({"tp": 2}, {"wrap": "hsdp"}, {"tp": 2, "wrap": None}),
    "stages": ({"pp": 2}, {}, {"pp": 2, "wrap": None}),
    "stages with keys alike": (STAGES, STAGES, STAGES),
    "zero": (ZERO, {}, ZERO),
    "zero alone": (ZERO, ZERO, ZERO),
    "container": (CONTAINER | {"tp": 2}, CONTAINER | {"pp": 2}, CONTAINER),
    "holder": (HOLDER, HOLDER | {"tp": 2}, HOLDER),
    "momentum that is a partial sum": (SGD | {"tp": 4, "wrap": None}, SGD | {"tp": 2}, SGD),
}


def on_changing_meshes(folder, steps):
    return {
        name: [run(partial(train, **each[step - 1]), folder / name, **stop) for step, stop in steps]
        for name, each in CHANGES.items()
    }


def on_one_mesh(folder):
    return {kind: run(partial(train, optimizer=kind), folder / kind)[0] for kind in ("adam", "sgd")}


def last_steps(folder):
    return on_changing_meshes(folder, [(3, {})]), on_one_mesh(folder)


@pytest.mark.slow
def test_a_run_goes_on_from_one_mesh_to_another_within_rounding(tmp_path):
    first_steps = partial(on_changing_meshes, tmp_path, [(1, {"stop_at": 1}), (2, {"stop_at": 2})])
    for found in on_ranks(first_steps, tmp_path, 4, deadline_s=300):
        assert found == {name: [(None, [])] * 2 for name in CHANGES}
    for found, unchanged in on_ranks(partial(last_steps, tmp_path), tmp_path, 2, deadline_s=300):
        for name, [(tensors, complaints)] in found.items():
            expected = unchanged["sgd" if CHANGES[name][0].get("optimizer") == "sgd" else "adam"]
            assert tensors and complaints == [], name
            for key, values in tensors.items():
                assert values == pytest.approx(expected[key], abs=1e-5), (name, key)


def with_own_weight(**sizes):
    """Each part of the mesh has its own copy of the weight, under one key."""
    model, mesh = nn.Linear(2, 2, bias=False), mesh_of(**sizes)["within"]
    model.weight = nn.Parameter(distribute_tensor(torch.zeros(2, 2), mesh, [Shard(0)]))
    for _ in relight.State(model=model).steps(1):
        model.weight.data.add_(dist.get_rank() + 1)
    return model.weight.to_local()[0, 0].item()


@pytest.mark.slow
def test_a_resize_that_drops_one_submeshs_own_weights_is_not_exact(tmp_path):
    on_ranks(partial(with_own_weight, parts=2, within=2), tmp_path, 4)
    resized = partial(run, partial(with_own_weight, parts=1, within=2), tmp_path)
    for _, complaints in on_ranks(resized, tmp_path / "outer", 2):
        assert "different ranks saved their own weight" in complaints[0]


def on_submeshes(folder):
    own, shared = partial(with_own_weight, parts=2, within=1), partial(with_own_weight, within=2)
    found = [run(own, folder), run(own, folder), run(shared, folder)]
    dist.barrier()
    index = folder / f"1/shards/model/{dist.get_rank()}.json"
    item = json.loads(index.read_text())["weight"]
    index.write_text(json.dumps({"weight": {key: item[key] for key in ("offsets", "sizes")}}))
    return [*found, run(own, folder)]


def drawn(*, uses, declares, model="tp"):
    context, mesh, layer = relight.context(), mesh_of(dp=1, tp=2), nn.Linear(2, 2)
    if declares == "first":
        relight.set_data_parallel_group(mesh["dp"])
    elif declares == "the whole mesh":
        relight.set_data_parallel_group(mesh)
    if model == "tp":
        parallelize_module(layer, mesh["tp"], ColwiseParallel())
    stage = model == "stage" and PipelineStage(layer, context.rank, 2, context.device)
    sampler = uses == "Sampler" and relight.Sampler(4, 4, shuffle=False)
    if declares == "late":
        relight.set_data_parallel_group(mesh["dp"].get_group())
    for step in relight.State(model=layer).steps(1, seed=0 if uses == "seed" else None):
        found = sampler.indices(step) if sampler else torch.rand(1).item()
    return context.dp_rank, context.dp_size, found, bool(stage)


def saved_with(make):
    model = nn.Module()
    model.register_buffer("it", make(mesh_of(dp=2)))
    list(relight.State(model=model).steps(1))


def with_a_sum_that_a_step_reduces():
    model = nn.Module()
    model.register_buffer("it", DTensor.from_local(torch.ones(1), mesh_of(dp=2), [Partial()]))
    for _ in relight.State(model=model).steps(1):
        model.it = model.it.redistribute(placements=[Replicate()])
    return model.it.full_tensor().item()


def with_another_rate(rate):
    model = fully_shard(nn.Linear(2, 2), mesh=mesh_of(dp=2))
    optimizer = Container(model, rate)
    (group,) = optimizer.optimizers[0].param_groups
    for _ in relight.State(model=model, optimizer=optimizer).steps(1):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return group["lr"], group is optimizer.optimizers[0].param_groups[0]


def on_two_ranks(folder):
    rank = dist.get_rank()
    uneven = partial(DTensor.from_local, torch.ones(1 + 2 * rank), shape=(4,), stride=(1,))
    cases = {
        "samples": partial(drawn, uses="Sampler", declares="first"),
        "draws": partial(drawn, uses="seed", declares="first"),
        "default": partial(drawn, uses="Sampler", declares=None, model="plain"),
        "neither": partial(drawn, uses=None, declares=None),
        "undeclared samples": partial(drawn, uses="Sampler", declares=None),
        "undeclared draws": partial(drawn, uses="seed", declares=None),
        "undeclared stages": partial(drawn, uses="Sampler", declares=None, model="stage"),
        "late": partial(drawn, uses="Sampler", declares="late"),
        "the whole mesh": partial(drawn, uses="Sampler", declares="the whole mesh"),
        "uneven": partial(saved_with, partial(uneven, placements=[Shard(0)])),
        "maximum": partial(
            saved_with, partial(DTensor.from_local, torch.ones(2), placements=[Partial("max")])
        ),
        "interleaved": partial(
            saved_with,
            partial(
                distribute_tensor, torch.ones(8), placements=[_StridedShard(0, split_factor=2)]
            ),
        ),
    }
    found = {name: run(case, folder / name)[0] for name, case in cases.items()}
    found["rates"] = [run(partial(with_another_rate, rate), folder / "rates") for rate in (1, 2)]
    found["sums"] = [run(with_a_sum_that_a_step_reduces, folder / "sums") for _ in range(2)]
    return found | {"submeshes": on_submeshes(folder / "submeshes")}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return folder, *on_ranks(partial(on_two_ranks, folder), folder, 2)


def test_the_ranks_of_one_layer_get_the_same_samples_and_draws(pair):
    _, first, second = pair
    assert first["samples"] == second["samples"] == (0, 1, [0, 1, 2, 3], False)
    assert first["draws"] == second["draws"] and first["draws"][:2] == (0, 1)
    assert [first["default"][:3], second["default"][:3]] == [(0, 2, [0, 1]), (1, 2, [2, 3])]
    assert second["neither"][:2] == (1, 2)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("undeclared samples", "Sampler's samples would differ .* the mesh of weight has"),
        ("undeclared draws", "seed= would differ .* Call relight.set_data_parallel_group"),
        ("undeclared stages", "the model is a pipeline"),
        ("late", "before you make a Sampler"),
        ("the whole mesh", "takes a 1-D mesh"),
        ("uneven", r"cannot keep model.it: this rank's piece has the shape \[\d\], .* for \[2\]"),
        ("maximum", "cannot keep model.it, which is P"),
        ("interleaved", "pieces of 'it' are interleaved"),
    ],
)
def test_what_would_be_wrong_is_refused_before_anything_is_saved(pair, case, words):
    folder, *ranks = pair
    assert all(re.search(words, found[case]) for found in ranks)
    assert saved_steps(folder / case) == []


def test_a_reduced_sum_is_not_loaded_into_each_of_its_terms(pair):
    _, first, _ = pair
    assert first["sums"] == [(2, [])] * 2


def test_a_changed_rate_reaches_the_optimizer_within_a_container(pair):
    _, first, _ = pair
    warning = "relight: optimizer.optimizers.0 has changed: lr 1 -> 2"
    assert first["rates"] == [((1, True), []), ((2, True), [warning])]


def test_each_copy_of_a_tensor_goes_back_to_its_submesh_also_from_an_earlier_release(pair):
    folder, *ranks = pair
    for rank, found in enumerate(ranks):
        saved, resumed, (_, complaints), from_bare_index = found["submeshes"]
        assert saved == resumed == from_bare_index == (rank + 1, [])
        assert "different ranks saved their own weight" in complaints[0]
        state = relight.State.read(folder / "submeshes/1", "model", rank=rank)
        assert state["weight"].tolist() == [[rank + 1] * 2] * 2
