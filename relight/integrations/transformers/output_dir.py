"""Copies files from the Trainer's `output_dir` into a checkpoint, and back at a resume.

The Trainer expects to find its best model there, and callbacks may have added files to its
checkpoint folders. The next attempt may run on a node that has neither.
"""

import os
import shutil
from pathlib import Path

from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from relight.training.calls import files_in
from relight.training.folders import gathered
from relight.training.session import Checkpoint, Writer

ADDED = "relight/"
"""The folder of a checkpoint that holds the files which relight adds to the Trainer's."""
BEST = f"{ADDED}best/"
TRAINING_FILES = ("optimizer", "scheduler", "scaler", "rng_state", "trainer_state", "training_args")


def path(trainer: Trainer) -> Path:
    return Path(trainer.args.output_dir or "")


def name(step: int) -> str:
    return f"{PREFIX_CHECKPOINT_DIR}-{step}"


def best_name(trainer: Trainer) -> str | None:
    best = trainer.state.best_model_checkpoint
    return Path(best).name if best and Path(best).is_dir() else None


def best_files(trainer: Trainer) -> dict[str, Writer]:
    """Return writers for the best model's files, unless the best model is the one being saved."""
    if best_name(trainer) in (None, name(trainer.state.global_step)):
        return {}
    files = _files(Path(trainer.state.best_model_checkpoint or ""), but=TRAINING_FILES)
    return {BEST + file: writer for file, writer in files.items()}


def other_files(trainer: Trainer) -> dict[str, Writer]:
    """Return writers for the other files in this step's folder, such as those from `on_save`.

    The weights and the training state are left out. Every rank calls this.
    """
    gathered(None)  # waits until every rank has written its files
    folder = path(trainer) / name(trainer.state.global_step)
    if trainer.args.process_index > 0 or not folder.is_dir():
        return {}
    return _files(folder, but=(*TRAINING_FILES, "model-", "model.safetensors"))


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
                _copy(checkpoint.path / file, folder / best / file.removeprefix(BEST))
            elif had_step and not file.startswith(ADDED):
                _copy(checkpoint.path / file, folder / name(checkpoint.step) / file)
    gathered(None)
    if best and (folder / best).is_dir():
        trainer.state.best_model_checkpoint = os.path.join(trainer.args.output_dir or "", best)


def _files(folder: Path, *, but: tuple[str, ...]) -> dict[str, Writer]:
    return {file: writer for file, writer in files_in(folder).items() if not file.startswith(but)}


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # a model that was loaded from it may still have it mapped
    shutil.copyfile(source, target)
