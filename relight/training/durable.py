"""Runs a class in the style of Ray Tune's `Trainable` as a training function."""

import inspect
import itertools
import pickle
import pkgutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from relight.run.metrics import by_name
from relight.training import calls
from relight.training.folders import save_folders
from relight.training.metrics import reportable

METHODS = ("setup", "step", "save_checkpoint", "load_checkpoint")
RETURNED = "returned.pkl"
"""The file that holds the dict that `save_checkpoint` returned, if it returned one."""


def durable(cls: type | str, *, stop: Mapping[str, float] | None = None) -> type:
    """Return an entry point, named `Durable<Name>`, that steps, saves and restores this class.

    `cls` may be "module:Class". Training ends when `step` returns `done=True`, or when a result
    reaches its bound in `stop`, such as `{"training_iteration": 100}`.
    """
    if isinstance(cls, str):
        cls = pkgutil.resolve_name(cls)
    if not isinstance(cls, type):
        raise TypeError(f"durable needs a class or 'module:Class', not {cls!r:.80}.")
    if issubclass(cls, _Durable):
        raise TypeError(f"{cls.__name__} is already durable: use it as the entry point as it is.")
    if missing := [method for method in METHODS if not callable(getattr(cls, method, None))]:
        raise TypeError(f"{cls.__name__} cannot be made durable: it has no {', '.join(missing)}.")
    fields = {"__module__": cls.__module__, "__doc__": cls.__doc__, "stop_at": dict(stop or {})}
    return type(f"Durable{cls.__name__}", (_Durable, cls), fields)


class _Durable:
    """Calling the class trains an instance of it, so a subclass is an entry point too."""

    stop_at: ClassVar[dict[str, float]]

    def __new__(cls, config: dict[str, Any]) -> Any:
        trainable: Any = super().__new__(cls)
        wants_config = cls.__init__ is not object.__init__ and (
            len(inspect.signature(trainable.__init__).parameters) > 0
        )
        trainable.__init__(*[config] if wants_config else [])
        if not _is_from_tune(trainable):  # Tune's constructor has already called `setup`.
            trainable.setup(config)
        _train(trainable, cls.stop_at)
        if hasattr(trainable, "cleanup"):
            trainable.cleanup()


def _train(trainable: Any, stop: Mapping[str, float]) -> None:
    checkpoint = calls.restore()
    if checkpoint:
        _set_iteration(trainable, checkpoint.step)
        _load(trainable, checkpoint.path)
        if _is_done(checkpoint.metrics, stop):
            return
    for step in itertools.count(checkpoint.step + 1 if checkpoint else 1):
        result = trainable.step()
        if not isinstance(result, Mapping):
            raise TypeError(f"step() should return a dict, not {type(result).__name__}.")
        _set_iteration(trainable, step)
        metrics = reportable({"training_iteration": step, **result})
        calls.report(metrics, step=step)
        done = _is_done(metrics, stop)
        if calls.should_save(step) or done or metrics.get("should_checkpoint"):
            _save(trainable, step, metrics)
        if done:
            return


def _is_done(metrics: Mapping[str, Any], stop: Mapping[str, float]) -> bool:
    named = by_name(dict(metrics))
    reached = (named[key] >= bound for key, bound in stop.items() if key in named)
    return bool(metrics.get("done")) or any(reached)


def _save(trainable: Any, step: int, metrics: Mapping[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        returned = trainable.save_checkpoint(folder)
        if isinstance(returned, dict):
            Path(folder, RETURNED).write_bytes(pickle.dumps(returned))
        elif returned is not None and Path(returned) != Path(folder):
            raise ValueError(
                f"save_checkpoint returned {returned!r:.200}: it should return a dict, None or "
                "the folder that it was given."
            )
        save_folders(Path(folder), step=step, metrics=metrics, remove=True, is_users_own=True)


def _load(trainable: Any, folder: Path) -> None:
    file = folder / RETURNED
    trainable.load_checkpoint(pickle.loads(file.read_bytes()) if file.exists() else str(folder))


def _is_from_tune(trainable: object) -> bool:
    tune = sys.modules.get("ray.tune")
    return tune is not None and isinstance(trainable, tune.Trainable)


def _set_iteration(trainable: Any, steps_done: int) -> None:
    """Set Tune's `self.iteration`. It has no public setter, so this uses a private attribute."""
    if _is_from_tune(trainable):
        trainable._iteration = steps_done
