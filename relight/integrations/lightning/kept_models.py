"""Brings the files of the user's `ModelCheckpoint` callbacks to wherever a run goes on."""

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


def capture(trainer: pl.Trainer) -> dict[str, Any]:
    unsaved = internals.UNSAVED_OF_MODEL_CHECKPOINT
    return {
        each.state_key: _moved({key: getattr(each, key) for key in unsaved}, each.dirpath, FOLDER)
        for each in _callbacks(trainer)
    }


def best_files(trainer: pl.Trainer) -> dict[str, Writer]:
    """The best model by each monitored metric. Training on would bring back none of those."""
    return {
        _stored_name(number): functools.partial(_write, Path(callback.best_model_path))
        for number, callback in enumerate(_callbacks(trainer))
        if callback.monitor and os.path.isfile(callback.best_model_path)
    }


def relocate(trainer: pl.Trainer, loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """Point the saved states to this attempt's folders, or the callbacks would drop them.

    A logger's version, and so the default folder, is new in each attempt.
    """
    for callback in _callbacks(trainer):
        if state := loaded["callbacks"].get(callback.state_key):
            folder = callback.dirpath
            vars(callback).update(_moved(saved.get(callback.state_key, {}), FOLDER, folder))
            loaded["callbacks"][callback.state_key] = _moved(state, state["dirpath"], folder)


def bring_files(
    trainer: pl.Trainer, loaded: Any, saved: dict[str, Any], checkpoint: Checkpoint, newest: Path
) -> None:
    """Put back the files that the saved states name. `newest` is the checkpoint's own model."""
    for number, callback in enumerate(_callbacks(trainer)):
        state, best = loaded["callbacks"].get(callback.state_key), _stored_name(number)
        if not state or "://" in str(callback.dirpath):
            continue
        saved_at = saved[callback.state_key][internals.LAST_STEP_SAVED]
        is_current = saved_at == checkpoint.step and newest.is_file()
        for old in _paths(state):
            new = Path(_moved(old, state["dirpath"], callback.dirpath))
            if old == state["best_model_path"] and best in checkpoint.files:
                # Even over a file of that name, which the lost steps may have rewritten.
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
