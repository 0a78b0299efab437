"""What kills, saves and steps cost a LoRA fine-tune, under relight and under torchrun."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

import relight
from benchmarks.figures import Figure
from benchmarks.kills import KILL_AFTER, KILL_COST, SAVE_EVERY, first_beyond, kill, victims_steps
from benchmarks.sitting import Sitting
from benchmarks.training import RELIGHT, TORCHRUN, Training, Workload, gaps_s
from tests.waiting import until

FULL = {"num_hidden_layers": 30, "vocab_size": 49152}
"""With `WIDTHS`, the shape of SmolLM2-135M, which is 538 MB in float32."""
QUICK = {"num_hidden_layers": 4, "vocab_size": 4096}
WIDTHS = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
FIRST_STEPS, STEADY_STEPS = 12, 15
"""During the first steps, relight's workers use the same cores to import for a restart."""
STEPS_BETWEEN_KILLS = 4
ADAPTER_COPIES = 3
"""Of each trained weight in a checkpoint: itself, and AdamW's two moments."""
NO_SAVES, ADAPTER = "torchrun, no saves", "adapter and optimizer"


def finetune(sitting: Sitting) -> Iterator[Figure]:
    """The runs with no fault go ABBA, so that a drift in speed favours neither side."""
    sitting.close()
    order = (NO_SAVES, RELIGHT) if sitting.quick else (RELIGHT, NO_SAVES, NO_SAVES, RELIGHT)
    kill_after = KILL_AFTER[: sitting.repeats]
    first_s, steps_s = {RELIGHT: [], NO_SAVES: []}, {RELIGHT: [], NO_SAVES: []}
    with tempfile.TemporaryDirectory() as base:
        adapter_mb = write_base_model(base, QUICK if sitting.quick else FULL)
        for number, label in enumerate(order, 1):
            system = RELIGHT if label == RELIGHT else TORCHRUN
            with Training(system, Workload(base_model=base)) as training:
                first_beyond(training, FIRST_STEPS + STEADY_STEPS)
                gaps = gaps_s(victims_steps(training))
                steady = gaps[FIRST_STEPS:][:STEADY_STEPS]
                print(f"{label}: median {median(steady):.3f} s, longest {max(gaps):.3f} s")
                first_s[label].append(sum(gaps[:FIRST_STEPS]))
                steps_s[label].append(mean(steady))
                if number == len(order):
                    ours, saves_mb = kills_and_saves(training, len(kill_after))
        with Training(TORCHRUN, Workload(base_model=base, save_every=SAVE_EVERY)) as training:
            theirs = [kill(training, step) for step in kill_after]

    kills = {RELIGHT: ours, TORCHRUN: theirs}
    kills_s, repeated = ({k: [each[i] for each in v] for k, v in kills.items()} for i in (0, 1))
    yield Figure(KILL_COST, "s", kills_s, by_mean=True).at_most(1 / 3, TORCHRUN)
    yield Figure("Finished steps done again", "steps", repeated, by_mean=True).within(0, 0)
    stored = {RELIGHT: [max(saves_mb)], ADAPTER: [ADAPTER_COPIES * adapter_mb]}
    yield Figure("The largest save after the first", "MB", stored).at_most(2, ADAPTER)
    yield Figure(f"Mean of {STEADY_STEPS} steps with no fault", "s", steps_s).at_most(
        1.03, NO_SAVES
    )
    yield Figure(f"The {FIRST_STEPS} steps before those", "s", first_s)


def write_base_model(folder: str, shape: dict[str, int]) -> float:
    """Save a model with random weights, and return the megabytes of its adapter."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    from benchmarks.runners.finetuning import LORA

    model = LlamaForCausalLM(LlamaConfig(**shape, **WIDTHS, tie_word_embeddings=True))
    model.save_pretrained(folder)
    base_mb = sum(weight.nbytes for weight in model.parameters()) / 1e6
    weights = get_peft_model(model, LoraConfig(**LORA)).parameters()
    adapter_mb = sum(weight.nbytes for weight in weights if weight.requires_grad) / 1e6
    print(f"The base model has {base_mb:.0f} MB, and its adapter {adapter_mb:.1f} MB")
    return adapter_mb


def kills_and_saves(training: Training, count: int) -> tuple[list[tuple[float, int]], list[float]]:
    """Return each kill's costs, and the megabytes that storage gained for each save around it.

    Each kill is followed by a save of the rescued state. The sizes come from the disk, and include
    the run's log.
    """
    [run] = relight.list_runs(str(training.storage))

    def read() -> relight.Run:
        return relight.read_run(str(training.storage), run.run_id)

    def until_committed(step: int) -> None:
        what = f"a checkpoint of step {step} or later"
        until(lambda: any(each.step >= step for each in read().checkpoints), what, 120)

    until_committed(1)
    costs, saves_mb = [], []
    for _ in range(count):
        newest, before = read().checkpoints[-1].step, files_in(training.storage)
        step = victims_steps(training)[-1].number
        costs.append(kill(training, step + STEPS_BETWEEN_KILLS))
        until_committed(step + 1)
        saves, after = sum(c.step > newest for c in read().checkpoints), files_in(training.storage)
        saves_mb.append(sum(after[file] for file in after.keys() - before.keys()) / 1e6 / saves)
    for failed, resumed in pairwise(read().attempts):
        print(f"{RELIGHT} resumed from {resumed.restored_from}. {failed.note or ''}")
    return costs, saves_mb


def files_in(folder: Path) -> dict[tuple[int, int], int]:
    """Return the size of each file by its inode and time, so that a new link counts for nothing."""
    sizes = {}
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):
            if file.is_file():
                status = file.stat()
                sizes[status.st_ino, status.st_mtime_ns] = status.st_size
    return sizes
