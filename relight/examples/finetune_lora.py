"""Teaches a small chat model to spell out digits, with TRL's `SFTTrainer` and LoRA.

relight run finetune_lora.yaml
"""

from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer  # type: ignore[attr-defined]

import relight
from relight.integrations.transformers import train

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def conversation(number: int) -> dict[str, Any]:
    words = " ".join(DIGITS[int(digit)] for digit in str(number))
    return {
        "prompt": [{"role": "user", "content": f"Spell {number}"}],
        "completion": [{"role": "assistant", "content": words}],
    }


def finetune(config: dict[str, Any]) -> None:
    set_seed(0)  # for the adapter's first weights
    rows = Dataset.from_list([conversation(number) for number in range(100, 1000)])
    split = rows.train_test_split(test_size=8, seed=0)
    has_gpu = relight.context().device.type == "cuda"
    trainer = SFTTrainer(
        config["model"],
        train_dataset=split["train"],
        eval_dataset=split["test"],
        peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        args=SFTConfig(
            use_cpu=not has_gpu,
            bf16=has_gpu,
            model_init_kwargs={"dtype": "float32"},
            max_steps=config["steps"],
            learning_rate=config["lr"],
            per_device_train_batch_size=config["batch"],
            logging_steps=5,
            eval_strategy="steps",
            eval_steps=config["eval_steps"],
            save_strategy="no",  # relight says when
            disable_tqdm=True,
        ),
    )
    train(trainer)
