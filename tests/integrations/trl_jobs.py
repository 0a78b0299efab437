"""TRL's trainers on a tiny model, with the settings under which they hold the most state."""

from dataclasses import dataclass

import datasets
import peft
import tokenizers
import transformers
import trl

from relight.training.state.fingerprints import fingerprint

WORDS = ["pad", "eos", *"abcdefgh"]
STEPS = 7
"""Enough for a second epoch, and for GRPO to generate three times."""


def write_base_model(folder):
    """DPO and GRPO load their reference model by the path from which the model came."""
    transformers.set_seed(0)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "pad"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="pad", eos_token="eos"
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=6000,  # so that a reference is too large to be copied at each step
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.1,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    # The ranks share precomputed columns through the dataset's folder, so it needs one.
    pairs = [{"prompt": text(n), "chosen": " a", "rejected": f" {text(n + 1)}"} for n in range(18)]
    datasets.Dataset.from_list(pairs).save_to_disk(f"{folder}/preferences")
    return str(folder)


def text(number):
    return " ".join(WORDS[2 + number * place % 8] for place in range(1, 3 + number % 3))


def count_of_a(completions, **_):
    return [float(completion.count("a") - len(completion) / 10) for completion in completions]


@dataclass(frozen=True)
class Job:
    method: str
    has_lora: bool

    def __str__(self):
        return self.method + " with LoRA" * self.has_lora

    def trainer(self, base, output_dir):
        transformers.set_seed(0)
        settings = {
            "output_dir": str(output_dir),
            "use_cpu": True,
            "max_steps": STEPS,
            "learning_rate": 0.02,
            "per_device_train_batch_size": 2,
            # A log after each step leaves the collected metrics empty at every boundary.
            "logging_steps": 1 if self == Job("SFT", has_lora=True) else 3,
            "save_strategy": "no",
            "disable_tqdm": True,
            "report_to": "none",
        }
        lora = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
        shared = {"peft_config": lora if self.has_lora else None}
        # With LoRA the reference is the model with its adapter switched off, and cannot be synced.
        synced = {"sync_ref_model": not self.has_lora, "ref_model_sync_steps": 2}
        if self.method == "SFT":
            rows = datasets.Dataset.from_list([{"text": text(n)} for n in range(18)])
            kind, args = trl.SFTTrainer, trl.SFTConfig(**settings, gradient_accumulation_steps=2)
        elif self.method.endswith("DPO"):
            rows = datasets.load_from_disk(f"{base}/preferences")
            settings["precompute_ref_log_probs"] = self.method != "DPO"
            kind, args = trl.DPOTrainer, trl.DPOConfig(**settings, **synced)
        else:
            rows = datasets.Dataset.from_list([{"prompt": text(n)} for n in range(4)])
            generation = {"num_iterations": 3, "num_generations": 2, "max_completion_length": 4}
            kind, shared["reward_funcs"] = trl.GRPOTrainer, count_of_a
            args = trl.GRPOConfig(**settings, **synced, **generation, beta=0.1)
        return kind(base, args=args, train_dataset=rows, **shared)


def results_of(trainer):
    """Hashes of the weights of the model and of its reference, and the logs."""
    models = {"model": trainer.model, "reference": getattr(trainer, "ref_model", None)}
    return {
        name: model and {key: fingerprint(value) for key, value in model.state_dict().items()}
        for name, model in models.items()
    } | {"logs": [untimed(entry) for entry in trainer.state.log_history]}


def untimed(entry):
    return {k: v for k, v in entry.items() if not k.endswith(("time", "_per_second"))}


JOBS = [Job(method, has_lora) for method in ("SFT", "DPO", "GRPO") for has_lora in (False, True)]
JOBS += [Job("precomputed DPO", has_lora=True)]
