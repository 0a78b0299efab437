"""Copies files from the Trainer's `output_dir` into a checkpoint, and back at a resume.

The Trainer expects to find its best model there, and callbacks may have added files to its
checkpoint folders. The next attempt may run on a node that has neither.
"""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from relight.training.calls import files_in
from relight.training.folders import put_back
from relight.training.session import Checkpoint, NotRescued, Writer, current

BEST = "relight/best/"
ADDED = ("relight/", "ranks/", "shards/", "state.json", "model.pt", "loop.", "variable.")
"""How the names begin of the files that relight adds to the Trainer's."""
TRAINING_FILES = ("optimizer", "scheduler", "scaler", "rng_state", "trainer_state", "training_args")


def path(trainer: Trainer) -> Path:
    return Path(trainer.args.output_dir or "")


def of(trainer: Trainer, step: int) -> Path:
    return path(trainer) / f"{PREFIX_CHECKPOINT_DIR}-{step}"


def best_name(trainer: Trainer) -> str | None:
    best = trainer.state.best_model_checkpoint
    return Path(best).name if best and Path(best).is_dir() else None


def files(trainer: Trainer, loop: Mapping[str, Any], weights: Collection[str]) -> dict[str, Writer]:
    """Return the best model's files, and those in this step's folder, such as from `on_save`.

    The training state is left out, and so is the step's model if it is among the `weights`.
    """
    found, step = dict[str, Writer](), of(trainer, loop["trainer_state"]["global_step"])
    if loop["best"] not in (None, step.name):
        best = _files(Path(loop["trainer_state"]["best_model_checkpoint"]), but=TRAINING_FILES)
        found |= {BEST + file: writer for file, writer in best.items()}
    if loop["in_output_dir"]:
        model = ("model-", "model.safetensors") if "model.safetensors" in weights else ()
        found |= _files(step, but=(*TRAINING_FILES, *model))
    return found


def restore(trainer: Trainer, checkpoint: Checkpoint, best: str | None, had_step: bool) -> None:
    """Restore the best model's folder, and this step's if `had_step`. Every rank calls this.

    Existing files are never trusted: the node may be new, later saves may have rotated the folders
    out, and a folder with the right name may belong to another run.
    """
    folder = path(trainer)
    if trainer.args.should_save:
        for file in sorted(checkpoint.files, key=lambda file: not file.startswith(BEST)):
            # The best model is copied first, since the Trainer rotates its folders by their age.
            if best and file.startswith(BEST):
                put_back(checkpoint, file, folder / best / file.removeprefix(BEST))
            elif had_step and not file.startswith(ADDED):
                put_back(checkpoint, file, of(trainer, checkpoint.step) / file)
    current().gather(None)
    if best and (folder / best).is_dir():
        trainer.state.best_model_checkpoint = os.path.join(trainer.args.output_dir or "", best)


def _files(folder: Path, *, but: tuple[str, ...]) -> dict[str, Writer]:
    if not folder.is_dir():  # A survivor may be on another node than rank 0 was.
        raise NotRescued(f"it cannot read {folder}")
    return {file: writer for file, writer in files_in(folder).items() if not file.startswith(but)}
