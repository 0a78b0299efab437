"""Carries the state and files of the user's `ModelCheckpoint` callbacks into the next attempt.

That attempt may run on another node, or write to another folder. So each checkpoint includes the
callbacks' best models, and a resume copies them back and corrects the paths in the saved states.
"""

import functools
import io
import mmap
import os
import shutil
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint

from relight.integrations.lightning import internals
from relight.training.session import Checkpoint, Writer, not_exact

FOLDER = "<dirpath>"
"""Stands for a callback's `dirpath` in the paths that `capture` returns."""


def capture(trainer: pl.Trainer) -> dict[str, Any]:
    """Return the attributes of each callback that Lightning does not restore."""
    unsaved = internals.UNSAVED_OF_MODEL_CHECKPOINT
    return {
        each.state_key: _moved({key: getattr(each, key) for key in unsaved}, each.dirpath, FOLDER)
        for each in _callbacks(trainer)
    }


def best_files(trainer: pl.Trainer) -> dict[str, Writer]:
    """Return a writer for each monitoring callback's best model, which a resume cannot recreate."""
    return {
        _stored_name(number): functools.partial(_write, Path(callback.best_model_path))
        for number, callback in enumerate(_callbacks(trainer))
        if callback.monitor and os.path.isfile(callback.best_model_path)
    }


def relocate(trainer: pl.Trainer, loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """Point the saved states to this attempt's folders, or the callbacks would discard them.

    The default folder changes in each attempt, because it includes the logger's version.
    """
    for callback in _callbacks(trainer):
        if state := loaded["callbacks"].get(callback.state_key):
            folder = callback.dirpath
            vars(callback).update(_moved(saved.get(callback.state_key, {}), FOLDER, folder))
            loaded["callbacks"][callback.state_key] = _moved(state, state["dirpath"], folder)


def restore_files(
    trainer: pl.Trainer, loaded: Any, saved: dict[str, Any], checkpoint: Checkpoint, newest: Path
) -> None:
    """Restore the files that the saved states name. `newest` is the checkpoint's Lightning file."""
    for number, callback in enumerate(_callbacks(trainer)):
        state, best = loaded["callbacks"].get(callback.state_key), _stored_name(number)
        if not state or "://" in str(callback.dirpath):
            continue
        saved_at = saved[callback.state_key][internals.LAST_STEP_SAVED]
        is_current = saved_at == checkpoint.step and newest.is_file()
        for old in _paths(state):
            new = Path(_moved(old, state["dirpath"], callback.dirpath))
            if old == state["best_model_path"] and best in checkpoint.files:
                # An existing file is overwritten, since steps after the save may have rewritten it.
                _copy(checkpoint.fetch([best]) / best, new)
            elif new.exists():
                continue
            elif os.path.isfile(old):
                _copy(Path(old), new)
            elif is_current and (old == state["last_model_path"] or not callback.monitor):
                _copy(newest, new)


def warn_of_lost_files(trainer: pl.Trainer) -> None:
    for callback in _callbacks(trainer):
        paths = _paths(callback.state_dict())
        if lost := [path for path in paths if "://" not in path and not os.path.exists(path)]:
            not_exact(
                f"ModelCheckpoint(monitor={callback.monitor!r}) names {', '.join(lost)}, which an "
                "earlier attempt wrote to a disk that is gone. The run's checkpoints keep only the "
                "best file by a monitored metric: give it a dirpath that outlasts the node."
            )


def _callbacks(trainer: pl.Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


def _stored_name(number: int) -> str:
    return f"best/{number}.ckpt"


def _paths(state: dict[str, Any]) -> list[str]:
    named = {state["best_model_path"], state["last_model_path"], *state["best_k_models"]}
    return sorted(filter(None, named))


def _moved(value: Any, old: Any, new: Any) -> Any:
    """Return `value` with every path in the folder `old` changed to the same path in `new`."""
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    if isinstance(value, str) and f"{value}/".startswith(f"{old}/"):
        return f"{new}{value.removeprefix(str(old))}"
    return value


def _write(file: Path, stream: io.RawIOBase) -> None:
    """Write a file through a memory map, since reading it would copy it twice."""
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    with file.open("rb") as source, mmap.mmap(source.fileno(), 0, flags, mmap.PROT_READ) as data:
        stream.write(data)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.partial")
    shutil.copyfile(source, partial)
    partial.replace(target)
