"""A LoRA fine-tune under the Transformers `Trainer`: one script for relight and for torchrun.

Its argument is a `benchmarks.training.Workload` as JSON. It notes each step in a file.
"""

import json
import os
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

if UNDER_RELIGHT := "UNDER_RELIGHT" in os.environ:
    from relight.integrations.transformers import train

SAMPLES, TOKENS = 1000, 48
LORA = {"r": 8, "target_modules": "all-linear", "lora_dropout": 0.05, "task_type": "CAUSAL_LM"}


class NoteSteps(TrainerCallback):
    def __init__(self, notes: str) -> None:
        self._notes = os.open(notes, os.O_WRONLY | os.O_APPEND)

    def on_step_end(self, args, state, control, **_) -> None:
        place = f"{args.process_index} {args.world_size} {os.getpid()}"
        os.write(self._notes, f"{place} {state.global_step} {time.monotonic()}\n".encode())


def main(config: dict) -> None:
    set_seed(0)
    base = AutoModelForCausalLM.from_pretrained(config["base_model"])
    texts = torch.randint(base.config.vocab_size, (SAMPLES, TOKENS))
    arguments = TrainingArguments(
        "output-dir",
        use_cpu=True,
        max_steps=10**6,
        per_device_train_batch_size=1,
        ddp_find_unused_parameters=False,
        save_strategy="steps" if config["save_every"] else "no",
        save_steps=config["save_every"] or 0,
        save_total_limit=3,
        disable_tqdm=True,
    )
    trainer = Trainer(
        get_peft_model(base, LoraConfig(**LORA)),
        arguments,
        train_dataset=[{"input_ids": text, "labels": text} for text in texts],
        callbacks=[NoteSteps(config["notes"])],
    )
    if UNDER_RELIGHT:
        train(trainer)
    else:
        os.makedirs(arguments.output_dir, exist_ok=True)
        trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
