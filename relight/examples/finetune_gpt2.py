"""Fine-tunes a language model on a text file, with the Transformers `Trainer`.

relight run finetune_gpt2.yaml --set config.text=/data/book.txt
"""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import relight
from relight.integrations.transformers import train


def finetune(config: dict[str, Any]) -> None:
    if not config["text"]:
        raise ValueError("name a text file that every node can read: --set config.text=PATH")
    tokenizer = AutoTokenizer.from_pretrained(config["model"])
    tokens = tokenizer(Path(config["text"]).read_text(), verbose=False)["input_ids"]
    blocks = torch.tensor(tokens).unfold(0, config["block"], config["block"])
    samples = [{"input_ids": block, "labels": block} for block in blocks]
    held_out = max(len(samples) // 20, 1)

    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(config["model"]),
        processing_class=tokenizer,
        train_dataset=samples[held_out:],
        eval_dataset=samples[:held_out],
        data_collator=torch.utils.data.default_collate,
        args=TrainingArguments(
            use_cpu=relight.context().device.type == "cpu",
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
