"""Carries the state and files of the user's `ModelCheckpoint` callbacks into the next attempt.

That attempt may run on another node, or write to another folder. So each checkpoint includes the
callbacks' best models, and a resume copies them back and corrects the paths in the saved states.
"""

import functools
import os
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint

from relight.integrations.lightning import internals
from relight.training import folders
from relight.training.session import NotRescued, Writer, current, map_file, not_exact

FILE = "checkpoint.ckpt"
FOLDER = "<dirpath>"
"""Stands for a callback's `dirpath` in the paths that `capture` returns."""


def capture(trainer: pl.Trainer) -> dict[str, Any]:
    """Return what Lightning does not restore of each callback, and which files it has written."""
    found = {}
    for each in _callbacks(trainer):
        unsaved = {key: getattr(each, key) for key in internals.UNSAVED_OF_MODEL_CHECKPOINT}
        found[each.state_key] = _moved(unsaved, each.dirpath, FOLDER) | {
            "best": each.best_model_path if each.monitor else "",
            "files": _files_in(each.dirpath, (each, unsaved[internals.LAST_STEP_SAVED])),
        }
    return found


def best_files(saved: dict[str, Any], *, is_rescue: bool) -> dict[str, Writer]:
    """Return a writer for each monitoring callback's best model, which a resume cannot recreate."""
    writers: dict[str, Writer] = {}
    for number, each in enumerate(saved.values()):
        if os.path.isfile(each["best"]):
            # The file is opened now, since the callback may delete it while it is being copied.
            writers[_stored_name(number)] = folders.opened(Path(each["best"]))
        elif is_rescue and each["best"] in each["files"]:
            raise NotRescued(f"the best model {each['best']} is gone, or is on another node")
    return writers


def relocate(trainer: pl.Trainer, loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """Bring the files and the saved states to this attempt's folders.

    The default folder changes in each attempt, because it includes the logger's version.
    """
    for number, callback in enumerate(_callbacks(trainer)):
        if not (state := loaded["callbacks"].get(callback.state_key)):
            continue
        own = _moved(saved[callback.state_key], FOLDER, callback.dirpath)
        vars(callback).update({key: own[key] for key in internals.UNSAVED_OF_MODEL_CHECKPOINT})
        loaded["callbacks"][callback.state_key] = _moved(state, state["dirpath"], callback.dirpath)
        if trainer.is_global_zero and "://" not in str(callback.dirpath):
            _restore_files(callback, state, _stored_name(number))
        if "files" in own and state["dirpath"] == callback.dirpath:
            stale = {*_files_in(callback.dirpath, object())} - {*own["files"]}
            _overwrite(callback, trainer.strategy.broadcast(stale))


def _restore_files(callback: ModelCheckpoint, state: dict[str, Any], best: str) -> None:
    checkpoint = current().restore()
    assert checkpoint
    is_current = getattr(callback, internals.LAST_STEP_SAVED) == checkpoint.step
    for old in _paths(state):
        new = Path(_moved(old, state["dirpath"], callback.dirpath))
        is_newest = is_current and (old == state["last_model_path"] or not callback.monitor)
        if old == state["best_model_path"] and best in checkpoint.files:
            # An existing file is overwritten, since steps after the save may have rewritten it.
            folders.put_back(checkpoint, best, new)
        elif not new.exists() and os.path.isfile(old):
            folders.replace_file(new, map_file(Path(old)))
        elif not new.exists() and is_newest and FILE in checkpoint.files:
            folders.put_back(checkpoint, FILE, new)


def _overwrite(callback: ModelCheckpoint, stale: set[str]) -> None:
    """Have the steps that are done again replace the files that they wrote, and not add `-v1`."""

    def file_exists(filepath: Any, trainer: pl.Trainer) -> bool:
        is_stale = filepath in stale
        stale.discard(filepath)
        return not is_stale and type(callback).file_exists(callback, filepath, trainer)

    if stale:
        vars(callback)["file_exists"] = file_exists


@functools.lru_cache(maxsize=16)
def _files_in(folder: Any, version: object) -> list[str]:
    """List a local folder. It is read again only for another `version`, and not at every step."""
    names = os.listdir(folder) if os.path.isdir(folder or "") else []
    return [os.path.join(folder, name) for name in names]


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
