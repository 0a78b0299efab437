"""What Lightning's checkpoint holds besides the model and the optimizers, which the engine has.

That is the state of the loops, the callbacks and the datamodule, and whatever a hook has added. A
rescue cannot run hooks, so the extras are taken at every step, with a marker for each live tensor.
"""

import copy
import functools
import operator
import pickle
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden

from relight.errors import CheckpointMismatch
from relight.training import torch_internals
from relight.training.session import current
from relight.training.state import formats
from relight.training.state.trees import Key, dotted, mapped

LIVE = "<live>"
"""Stands for the model's tensor of the same key or, as the "state_dict", for all of them."""
PICKLED = "relight_pickled"
"""The key for the entries that only pickled code can load, each as bytes."""
HYPERPARAMETERS = [
    f"{owner}{key}" for owner in ("", "datamodule_") for key in ("hyper_parameters", "hparams_type")
]
ALLOW = "allow pickled code with fit(..., weights_only=False), which trusts the run's storage."


class Extras:
    """Takes the extras when they are first asked for, so a step that nobody records costs none."""

    def __init__(self, trainer: Any, dump: Callable[[], Any], may_unpickle: bool) -> None:
        self.hyperparameters: dict[str, Any] = {}
        """These may be any objects, and a resume does not need them. They are taken only once."""
        self._trainer, self._dump, self._may_unpickle = trainer, dump, may_unpickle
        self._state: dict[str, Any] | None = {}
        self._has_collectives = False
        hook, callbacks = "on_save_checkpoint", trainer.callbacks
        self._is_hooked = is_overridden(hook, trainer.lightning_module) or any(
            is_overridden(hook, each, pl.Callback) for each in callbacks
        )

    def note_boundary(self) -> None:
        # One rank may stop recording before another, and must still join a hook's collectives.
        self._state = self._take() if self._has_collectives else None

    def state_dict(self) -> dict[str, Any]:
        if self._state is None:
            before = torch_internals.collectives_begun()
            self._state = self._take()
            self._has_collectives = torch_internals.collectives_begun() != before
        return self._state

    def _take(self) -> dict[str, Any]:
        live = self._trainer.lightning_module.state_dict() if self._is_hooked else {}
        weights: Any = {"lightning_module_state_dict": lambda: copy.copy(live)}
        with patch.multiple(self._trainer.strategy, **weights, optimizer_state=self._state_of):
            state = self._dump()
        state.pop("optimizer_states", None)
        state["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)  # see `fetcher`
        given = {key: state.pop(key) for key in HYPERPARAMETERS if key in state}
        self.hyperparameters = self.hyperparameters or {
            key: formats.Pickled(pickle.dumps(value)) if any(formats.unloadable(value)) else value
            for key, value in given.items()
        }

        def marked(key: Key, leaf: Any) -> Any:
            return LIVE if torch.is_tensor(leaf) and leaf is live.get(key[-1]) else leaf

        state = mapped(state, marked) if self._is_hooked else state | {"state_dict": LIVE}
        for key, value in list(formats.unloadable(state)):
            if not self._may_unpickle:
                current().mistake(
                    f"Lightning's checkpoint holds a {type(value).__name__} at {dotted(key)!r}. "
                    f"Keep plain data and tensors there, or {ALLOW}"
                )
            if key[0] in state:
                state.setdefault(PICKLED, {})[key[0]] = pickle.dumps(state.pop(key[0]))
        return dict(state)

    def _state_of(self, optimizer: Any) -> Any:
        is_readable = self._is_hooked and not hasattr(optimizer, "consolidate_state_dict")
        return optimizer.state_dict() if is_readable else {}


def for_file(extras: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """Return the extras with the model's `weights` in them, as Lightning would have saved them."""
    state = _filled(extras, lambda key: weights[key[-1]] if key[1:] else weights)
    return state | {key: formats.Pickled(each) for key, each in state.pop(PICKLED, {}).items()}


def for_hooks(extras: dict[str, Any], file: dict[str, Any], may_unpickle: bool) -> Any:
    """Return a rank's extras for the hooks that load them, with the weights of Lightning's file."""
    state = _filled(extras, lambda key: functools.reduce(operator.getitem, key, file))
    if (pickled := state.pop(PICKLED, {})) and not may_unpickle:
        raise CheckpointMismatch(f"The checkpoint's {min(pickled)} is pickled. To resume, {ALLOW}")
    return state | {key: pickle.loads(each) for key, each in pickled.items()}


def _filled(extras: dict[str, Any], live: Callable[[Key], Any]) -> dict[str, Any]:
    return dict(mapped(extras, lambda k, v: live(k) if type(v) is str and v == LIVE else v))
