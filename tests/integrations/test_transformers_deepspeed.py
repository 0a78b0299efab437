"""Under DeepSpeed the Trainer saves and loads the shards, and the engine keeps everything else."""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

import relight
from relight.errors import Diverged
from relight.training.calls import context
from tests.exporting.test_export import read
from tests.integrations.transformers_jobs import Counts, Job, Rows, only_step, run
from tests.training.ranks import attempt, on_ranks, saved_steps

pytestmark = pytest.mark.slow

ZERO_2 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
}
ARGUMENTS = {"deepspeed": ZERO_2, "use_cpu": False, "gradient_accumulation_steps": 2}
ARGUMENTS |= {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
ARGUMENTS |= {"metric_for_best_model": "eval_loss", "load_best_model_at_end": True}
ARGUMENTS |= {"logging_steps": 1, "max_steps": 20, "dataloader_pin_memory": False}
ARGUMENTS |= {"accelerator_config": {"use_configured_state": True}}


class HoldsTheObjects(TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, **_):
        assert optimizer.optimizer.partition_gradients  # which is ZeRO's second stage
        self.model, self.optimizer = model, optimizer


def callbacks():
    return [HoldsTheObjects(), EarlyStoppingCallback(3)]


def turn_deepspeed_on(folder):
    """Accelerate does this by itself only on an accelerator."""
    os.environ.update(DS_ACCELERATOR="cpu", TRITON_CACHE_DIR=str(folder))
    import deepspeed

    # On the CPU, DeepSpeed would first compile an all-reduce over shared memory, which is slow.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    PartialState(cpu=True).distributed_type = DistributedType.DEEPSPEED


class OneOfSeveral(Job):
    def trainer(self, output_dir):
        AcceleratorState._reset_state()  # Accelerate allows one DeepSpeed Trainer in a process.
        return super().trainer(output_dir)


def attempts(folder):
    turn_deepspeed_on(folder)
    data, place = partial(Rows, 40, noisy=True), context()
    job = OneOfSeveral(ARGUMENTS, data, callbacks, kind=Counts)

    def resumed(name, step, **changes):
        dist.barrier()
        if place.rank == 0:
            only_step(folder / "whole", step, folder / name)
        dist.barrier()
        changed = replace(job, arguments=job.arguments | changes)
        result, session = run(changed, folder / name, context=place)
        assert session.problems == []
        return result

    alone, _ = attempt(partial(job, folder / "alone", Trainer.train), folder, context=place)
    unbroken, _ = run(job, folder / "whole", every=1, context=place)
    results = [alone, unbroken, resumed("mid-epoch", 3), resumed("new epoch", 5)]
    slower = resumed("slower", 3, learning_rate=0.002)
    diverging = replace(job, arguments=job.arguments | {"learning_rate": float("inf")})
    with pytest.raises(Diverged):
        run(diverging, folder / "diverged", every=1, context=place)
    return results, slower


def rates(result):
    return [entry["learning_rate"] for entry in result["logs"] if "learning_rate" in entry]


def test_zero_2_resumes_exactly_on_a_new_node(tmp_path):
    for (alone, *others), slower in on_ranks(partial(attempts, tmp_path), tmp_path, 2):
        assert 5 < alone["step"] < 20 and alone["best"] == "checkpoint-2"
        for result in others:
            assert [key for key in alone if result[key] != alone[key]] == []
        assert rates(slower)[3] == pytest.approx(rates(alone)[3] / 10)
    assert saved_steps(tmp_path / "diverged") == []
    assert not (tmp_path / "whole/output/relight-saving").exists()
    exported = read(relight.export(tmp_path / "runs", tmp_path / "whole/2", tmp_path / "model"))
    assert exported["layers.0.weight"].tolist() == alone["weights"]["layers.0.weight"]
