"""What `relight export` makes of State's checkpoints, and of a script's own files."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import relight
from relight.cli import main
from relight.exporting import writers
from relight.training import safetensors_file
from relight.training.session import map_file
from tests.training.ranks import attempt, on_ranks

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def read(folder, pattern="*.safetensors"):
    files = (safetensors_file.read(map_file(file)) for file in folder.glob(pattern))
    return {key: tensor for tensors in files for key, tensor in tensors.items()}


def assert_equal(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def exported(source, **options):
    dest = source.with_name(f"export-{len(list(source.parent.iterdir()))}")
    return relight.export(source.parent / "no-runs", source, dest, **options)


def layers():
    torch.manual_seed(0)
    return nn.ModuleDict({name: nn.Linear(5, 5) for name in "ab"})


def train(model, **more):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in relight.State(model=model, optimizer=optimizer, **more).steps(1):
        sum(each.square().sum() for each in model.parameters()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def sharded_stages():
    """Each of two stages has one layer, which is sharded over the stage's two ranks."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp")), layers()
    del model["ba"[mesh["pp"].get_local_rank()]]
    for layer in model.values():
        for name, each in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(distribute_tensor(each, mesh["dp"], [Shard(0)])))
    experts = nn.ParameterDict({"router": torch.ones(1), "expert": torch.ones(1)})
    experts["expert"].data *= relight.context().rank
    stage = torch.full([2], float(mesh["pp"].get_local_rank()))
    alike = nn.ParameterDict({"weight": distribute_tensor(stage, mesh["dp"], [Shard(0)])})
    train(model, experts=experts, alike=alike)


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    on_ranks(sharded_stages, folder := tmp_path_factory.mktemp("stages"), 4)
    return folder / "1"


@pytest.fixture
def whole(tmp_path):
    """The same training in one process. Its checkpoint is `tmp_path / "1"`."""
    model = layers()
    return model, attempt(lambda: train(model), tmp_path)[0]


def test_sharded_stages_come_out_as_the_whole_model(stages, whole, monkeypatch):
    weights = whole[0].state_dict()
    assert_equal(read(folder := exported(stages)), weights)
    assert os.listdir(folder) == ["model.safetensors"]
    assert_equal(read(exported(stages, object="model.b")), whole[0]["b"].state_dict())

    monkeypatch.setattr(writers, "FILE_BYTES", 60)
    folder = exported(stages, dtype="bfloat16")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 120} and len(os.listdir(folder)) == 3
    by_index = {key: read(folder, file)[key] for key, file in index["weight_map"].items()}
    assert_equal(by_index, {key: each.bfloat16() for key, each in weights.items()})


def test_dcp_loads_the_model_and_its_optimizer_in_one_process(stages, whole):
    optimizer = torch.optim.AdamW((model := layers()).parameters(), lr=5)
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    dcp.load(state, checkpoint_id=exported(stages, format="dcp"))
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    assert_equal(model.state_dict(), whole[0].state_dict())
    assert_equal(optimizer.state_dict()["state"], whole[1].state_dict()["state"])
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_tensors_that_differ_by_rank_are_all_kept(stages, caplog):
    folder = exported(stages, object="experts")

    assert_equal(read(folder), {"router": torch.ones(1), "expert": torch.zeros(1)})
    for rank in (1, 2, 3):
        assert_equal(read(folder / f"ranks/{rank}"), {"expert": torch.ones(1) * rank})
    assert "experts differs by rank in expert." in caplog.text

    folder = exported(stages, object="alike")
    assert os.listdir(folder / "ranks") == ["2"]
    assert [read(folder / each)["weight"].sum() for each in ("", "ranks/2")] == [0, 2]


def test_a_plain_model_keeps_both_names_of_a_tied_weight_and_its_integers(tmp_path):
    def program():
        for _ in relight.State(net=net, settings={"text": "a"}).steps(1):
            pass

    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    net[1].weight, net[3].bias = net[0].weight, nn.Parameter(torch.empty(0))
    attempt(program, tmp_path)

    assert_equal(read(exported(tmp_path / "1", dtype=torch.float16)), net.half().state_dict())


@pytest.mark.parametrize(
    ("fixture", "source"),
    [
        ("format-1-release", "first"),
        ("format-1-release", "released@latest"),
        ("format-2-release", "second"),
        ("format-2-release", "released@1"),
    ],
)
def test_released_runs_and_models_are_exported(tmp_path, fixture, source):
    storage = shutil.copytree(FIXTURES / fixture / "runs", tmp_path / "runs")
    fetched = relight.fetch(storage, source, tmp_path / "fetched")
    assert main(["export", source, f"{tmp_path}/new/model", "--storage", str(storage)]) == 0
    weights = torch.load(fetched / "model.pt")

    assert os.listdir(tmp_path / "new/model") == ["model.safetensors"]
    assert_equal(read(tmp_path / "new/model"), weights)
    state = {"model": {key: torch.empty_like(each) for key, each in weights.items()}}
    dcp.load(state, checkpoint_id=relight.export(storage, source, tmp_path / "dcp", format="dcp"))
    assert_equal(state["model"], weights)


def test_only_the_chosen_steps_model_is_downloaded(tmp_path):
    storage = shutil.copytree(FIXTURES / "format-1-release/runs", tmp_path / "runs")
    [earlier] = storage.glob("first/checkpoints/*-step2-*")
    (earlier / "optimizer.pt").unlink()

    folder = relight.export(storage, "first", tmp_path / "model", step=2)

    assert_equal(read(folder), torch.load(earlier / "model.pt"))


class Harmful:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_scripts_own_files_are_read_without_running_their_code(tmp_path):
    weights, saved = layers().state_dict(), tmp_path / "saved"
    dcp.save({"model": weights, "step": 3}, checkpoint_id=saved / "inner")
    assert_equal(read(exported(saved)), weights)

    shutil.copytree(saved, bad := tmp_path / "bad")
    (bad / "inner/.metadata").write_bytes(pickle.dumps(Harmful(tmp_path / "ran")))
    torch.save({"net": weights, "options": Harmful(tmp_path / "ran")}, saved / "other.pt")
    for source, name in (bad, None), (saved, "other"):
        with pytest.raises(relight.RelightError, match="cannot be read"):
            exported(source, object=name)
    assert not (tmp_path / "ran").exists()

    torch.save({"net": weights, "options": nn.ReLU()}, saved / "other.pt")
    assert_equal(read(exported(saved, object="other.net")), weights)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("1 --object optimiser", "no object 'optimiser'. It holds: optimizer, model."),
        ("1 --object model.c", "No key of model begins with 'c'"),
        ("1 --dtype int8", "Choose a dtype of"),
        ("1 --format onnx", "--format"),
        ("1 --step 1", "is a folder, which holds one checkpoint"),
        ("1 --step 1 --best", "Choose one of --step and --best"),
        ("./2", "./2 is not a folder"),
        ("2", "There is no run '2'"),
        ("1/ranks", "holds no model that relight can read. Its files are: 0/generators.json"),
    ],
)
def test_bad_input_is_refused(whole, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    source, *flags = arguments.split()
    before = os.listdir()

    assert main(["export", source, "out", *flags, "--storage", "runs"]) == 2
    assert message in capsys.readouterr().err and os.listdir() == before


@pytest.mark.parametrize("format", ["safetensors", "dcp"])
def test_a_failure_midway_leaves_the_destination_as_it_was(stages, tmp_path, format):
    source = shutil.copytree(stages, tmp_path / "source")
    (source / "shards/model/3.pt").write_bytes(b"damaged")
    (dest := tmp_path / "dest").mkdir()

    with pytest.raises(relight.RelightError, match="source cannot be read"):
        relight.export(tmp_path, source, dest, format=format)
    assert os.listdir(dest) == []
    with pytest.raises(relight.RelightError, match="is in the way"):
        relight.export(tmp_path, source, source)


def test_a_model_that_is_stored_only_in_part_is_refused(whole, tmp_path):
    manifest = json.loads((file := tmp_path / "1/state.json").read_text())
    folder = {"files": {"config.json": {"quantization_config": {}}}}
    manifest["objects"]["model"]["pretrained"] = {"": {"": folder}}
    file.write_text(json.dumps(manifest))
    with pytest.raises(relight.RelightError, match="model is quantized"):
        exported(tmp_path / "1")
    assert read(exported(tmp_path / "1", object="model.a"))

    (engine := tmp_path / "deepspeed/engine").mkdir(parents=True)
    torch.save({"module": whole[0].state_dict()}, engine / "mp_rank_00_model_states.pt")
    assert read(exported(engine.parent))
    (engine / "layer_0_expert_0_mp_rank_00_model_states.pt").touch()
    with pytest.raises(relight.RelightError, match="holds no model"):
        exported(engine.parent)
