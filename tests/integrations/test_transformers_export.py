"""An export of a Transformers or PEFT model loads with `from_pretrained`, and computes the same."""

import copy
import os
from dataclasses import dataclass
from functools import partial

import lightning
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import relight
from tests.exporting.test_export import assert_equal, exported
from tests.training.ranks import attempt, on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
TOKENS = torch.tensor([[1, 2, 3, 4]])
ROWS = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 2


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def lora(**options):
    return peft.LoraConfig(r=2, **{"target_modules": ["q_proj", "v_proj"], **options})


def with_trained_norm(model):
    model = peft.get_peft_model(model, lora(use_dora=True, modules_to_save=["down_proj"]))
    model.get_base_model().model.norm.requires_grad_()
    return model


def with_added_adapter(model):
    model.add_adapter(lora())
    return model


def with_more_tokens(model):
    model.resize_token_embeddings(12, mean_resizing=False)
    return peft.get_peft_model(model, lora())


def logits(model):
    return model.eval()(TOKENS).logits.detach()


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for _ in relight.State(model=model, optimizer=optimizer).steps(2):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return logits(model)


def train_sharded(wrap):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = llama() if wrap is None else wrap(llama())
    return train(fully_shard(model, mesh=init_device_mesh("cpu", (2,))))


def test_a_sharded_model_has_its_config_and_each_tied_weight_once(tmp_path):
    trained, _ = on_ranks(partial(train_sharded, None), tmp_path, 2)
    folder = exported(tmp_path / "2")
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )

    assert not any(found.values()) and logits(model).equal(trained)
    model.save_pretrained(theirs := tmp_path / "theirs")
    assert sorted(os.listdir(folder)) == sorted(os.listdir(theirs))
    assert_equal(*(load_file(each / "model.safetensors") for each in (folder, theirs)))
    assert (folder / "config.json").read_text() == (theirs / "config.json").read_text()
    smaller = type(model).from_pretrained(exported(tmp_path / "2", dtype="bfloat16"))
    assert smaller.dtype == torch.bfloat16


def test_a_sharded_adapter_comes_with_the_base_weights_that_were_trained(tmp_path):
    trained, _ = on_ranks(partial(train_sharded, with_trained_norm), tmp_path, 2)
    folder = exported(tmp_path / "2")

    assert sorted(os.listdir(folder)) == ["adapter_config.json", "adapter_model.safetensors"]
    assert not any("embed" in key for key in load_file(folder / "adapter_model.safetensors"))
    assert logits(peft.PeftModel.from_pretrained(llama(), folder)).equal(trained)


PROMPT = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
ADAPTERS = {
    "named": lambda model: peft.get_peft_model(model, lora(), adapter_name="named"),
    "prompt": lambda model: peft.get_peft_model(model, copy.copy(PROMPT)),
    "added": with_added_adapter,
    "resized": with_more_tokens,
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_each_kind_of_adapter_loads(tmp_path, kind):
    llama().save_pretrained(tmp_path / "base")
    load = partial(transformers.LlamaForCausalLM.from_pretrained, tmp_path / "base")
    trained, _ = attempt(partial(train, ADAPTERS[kind](load())), tmp_path)
    folder, base = exported(tmp_path / "2") / ("named" if kind == "named" else ""), load()
    if kind == "resized":
        base.resize_token_embeddings(12, mean_resizing=False)

    assert logits(peft.PeftModel.from_pretrained(base, folder)).equal(trained)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_trainers_checkpoints_load_with_and_without_relights_files(tmp_path, has_adapter):
    from relight.integrations.transformers import train as train_with_relight

    model = peft.get_peft_model(llama(), lora()) if has_adapter else llama()
    options = {"use_cpu": True, "max_steps": 2, "save_steps": 2, "learning_rate": 0.1}
    arguments = transformers.TrainingArguments(tmp_path / "output", **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS)
    attempt(partial(train_with_relight, trainer), tmp_path)

    for source in tmp_path / "2", tmp_path / "output/checkpoint-2":
        load = partial(peft.PeftModel.from_pretrained, llama())
        loaded = (load if has_adapter else type(model).from_pretrained)(folder := exported(source))
        assert logits(loaded).equal(logits(model))
        assert (exported(source, format="dcp") / ".metadata").exists()
        assert {*os.listdir(folder)} - {"generation_config.json"} == {
            "adapter_" * has_adapter + name for name in ("config.json", "model.safetensors")
        }


@dataclass
class Settings:
    width: int = 8


class Module(lightning.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = llama()
        self.register_buffer("average", torch.zeros(1))

    def training_step(self, batch):
        return self.backbone(**batch).loss

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["average"] = torch.ones(1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def test_lightnings_checkpoints_give_the_module_or_the_model_inside_it(tmp_path, monkeypatch):
    from relight.integrations.lightning import Trainer

    def fit():
        trainer = Trainer(max_steps=2, logger=False, default_root_dir=tmp_path / "output")
        trainer.fit(module, torch.utils.data.DataLoader(ROWS))

    module = Module(Settings())
    attempt(fit, tmp_path)
    (alone := tmp_path / "alone").mkdir()
    next(tmp_path.glob("output/**/*.ckpt")).rename(alone / "checkpoint.ckpt")
    monkeypatch.delitem(globals(), "Settings")  # an export has not imported the program
    module.average += 1

    for source in tmp_path / "2", alone:
        assert (exported(source, format="dcp") / ".metadata").exists()
        assert_equal(load_file(exported(source) / "model.safetensors"), module.state_dict())
    folder = exported(tmp_path / "2", object="model.backbone")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert logits(loaded).equal(logits(module.backbone))
