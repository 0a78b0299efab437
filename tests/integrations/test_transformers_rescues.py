"""A Trainer that is killed in any phase of a step goes on from a peer or from memory, exactly."""

from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin

import relight
from relight.integrations.transformers import train
from relight.training.session import current, install
from relight.training.state.shards import is_sharded, local
from tests.integrations.transformers_jobs import Averages, Counts, Decay, Job, Rows, run, untimed
from tests.training.programs.attempts import Kill, Killed, KillingSession, Run
from tests.training.ranks import on_ranks

pytestmark = pytest.mark.slow

ARGUMENTS = {"max_steps": 8, "gradient_accumulation_steps": 2, "logging_steps": 2}
ARGUMENTS |= {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
ARGUMENTS |= {"metric_for_best_model": "eval_loss", "load_best_model_at_end": True}
KILLS = {
    # The phase and the step that is under way: where the run goes on from, and after which step.
    ("forward", 2): ("peer", 1),
    ("second forward", 3): ("peer", 2),
    ("evaluation", 3): ("storage", 2),
    ("after the update", 5): ("memory", 4),
    ("backward", 6): ("peer", 5),
    ("before the update", 8): ("peer", 7),
}


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    config.attention_dropout, config.use_cache = 0.1, False
    return transformers.LlamaForCausalLM(config)


def lora():
    """One weight of the base model is trained beside the adapter."""
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.1)
    model = peft.get_peft_model(base := llama(), config)
    base.model.norm.weight.requires_grad_(True)
    return model


def texts(size=32):
    tokens = torch.randint(16, (size, 4), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def averages():
    return [Averages()]


def decay_and_averages():
    return [Decay(), Averages()]


def add_kill(trainer, session, phase, step):
    """Kill all ranks in that phase. Rank 1 is the survivor if its state can serve."""

    def point(name, *_, **__):
        has_counted = name == "evaluation"
        if name == phase and trainer.state.global_step + (not has_counted) == step:
            session.kill = Kill(0, "peer", survivor=1)
            session.pass_point(name)

    def before_forward(module, inputs):
        is_last = trainer.accelerator.sync_gradients
        point("evaluation" if not module.training else "second forward" if is_last else "forward")

    trained = next(each for each in trainer.model.parameters() if each.requires_grad)
    trained.register_hook(partial(point, "backward"))
    trainer.model.register_forward_pre_hook(before_forward)
    trainer.add_callback(callback := transformers.TrainerCallback())
    callback.on_pre_optimizer_step = partial(point, "before the update")
    callback.on_optimizer_step = partial(point, "after the update")


def shard(trainer):
    """Turn Accelerate's FSDP2 on, which it does by itself only on an accelerator."""
    state = trainer.accelerator.state
    state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )


def attempt(job, run, kill=None, is_fsdp=False):
    outer = current()
    install(session := KillingSession(run, outer.context, None))
    trainer = job.trainer(run.folder)
    if job.data is texts:
        trainer.eval_dataset = texts(4)
    if is_fsdp:
        shard(trainer)
    if kill:
        add_kill(trainer, session, *kill)
    with suppress(Killed):
        train(trainer)
    assert session.was_killed == bool(kill)
    assert is_fsdp == any(map(is_sharded, trainer.model.parameters()))
    session.hand_on()
    install(outer)
    torch.distributed.barrier()
    return {
        "weights": {key: local(each).tolist() for key, each in trainer.model.state_dict().items()},
        "logs": [untimed(entry) for entry in trainer.state.log_history],
        "files": sorted(str(file.relative_to(run.folder)) for file in run.folder.rglob("*")),
    }


def killed_runs(job, folder, kills, is_fsdp=False):
    """Kill one run in each phase in turn. Rank 0 keeps the files of the last rescue."""
    unbroken = attempt(job, Run(folder / "whole"), is_fsdp=is_fsdp)
    run, resumes = Run(folder / "killed", snapshot_every=4), []
    for kill in kills:
        attempt(job, run, kill, is_fsdp)
        resumes.append((run.newest.source, run.newest.step))
        if run.newest.source == "peer":
            rescued = run.checkpoint()
    assert attempt(job, run, is_fsdp=is_fsdp) == unbroken
    assert run.problems == []
    return resumes, None if is_fsdp else rescued.path


@pytest.mark.parametrize("workers", [2, 3])
def test_a_kill_in_each_phase_ends_like_an_unbroken_run(tmp_path, workers):
    if workers == 2:
        job = Job(ARGUMENTS, texts, averages, lora, Counts)
    else:
        data = partial(Rows, 40, noisy=True)
        job = Job(ARGUMENTS, data, decay_and_averages, kind=Counts)
    resumes, rescued = on_ranks(partial(killed_runs, job, tmp_path, KILLS), tmp_path, workers)[0]

    assert resumes == list(KILLS.values())
    state = transformers.TrainerState.load_from_json(rescued / "trainer_state.json")
    assert (state.global_step, state.log_history[-1]["step"]) == (7, 6)
    if workers == 2:
        served = peft.PeftModel.from_pretrained(llama(), rescued).state_dict()
        saved = relight.State.read(rescued, "model")
        assert all(torch.equal(served[key], saved[key]) for key in saved if "lora" in key)


def killed_before_the_save_is_whole(job, folder):
    """The Trainer saves step 3, and relight's own save of that step is lost."""
    run = Run(folder / "killed")
    run.commit = lambda saved: saved.source == "peer" and Run.commit(run, saved)
    attempt(job, run, ("backward", 4))
    rescued = run.newest and run.newest.step
    return rescued, attempt(job, run) == attempt(job, Run(folder / "whole"))


def test_a_peer_serves_in_the_step_after_the_trainers_own_save(tmp_path):
    job = Job({"max_steps": 4, "save_strategy": "steps", "save_steps": 3}, texts, model=lora)
    work = partial(killed_before_the_save_is_whole, job, tmp_path)
    assert on_ranks(work, tmp_path, 2) == [(3, True)] * 2


def quantized_lora():
    """Like bitsandbytes, a layer saves a key that `load_state_dict` does not take."""
    (model := lora()).get_base_model().hf_quantizer = SimpleNamespace(is_trainable=True)
    model.lm_head.register_state_dict_post_hook(
        lambda _, state, prefix, __: state.update({f"{prefix}weight.absmax": torch.ones(1)})
    )
    return model


def test_a_quantized_base_model_is_left_out(tmp_path):
    job = Job({"max_steps": 2}, texts, model=quantized_lora)
    run(job, tmp_path, stop_at=1)
    assert run(job, tmp_path)[0] == run(job, tmp_path / "whole")[0]


@pytest.mark.parametrize("model", [llama, lora])
def test_a_model_under_fsdp2_goes_on_from_memory(tmp_path, model):
    arguments = ARGUMENTS | {"save_strategy": "no", "load_best_model_at_end": False}
    job = Job(arguments, texts, model=model)
    work = partial(killed_runs, job, tmp_path, [("second forward", 6)], is_fsdp=True)
    assert on_ranks(work, tmp_path, 2)[0][0] == [("memory", 4)]
