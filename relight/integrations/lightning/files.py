"""Writes and reads checkpoint files so that a resume does not have to run pickled code.

Hyperparameters that need such code go into a nested pickle, which `load` skips. Lightning itself
can still load the whole file.
"""

import functools
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from relight.errors import CheckpointMismatch
from relight.training.session import Writer
from relight.training.state import formats
from relight.training.state.checks import loadable
from relight.training.state.trees import Key, mapped

HYPERPARAMETERS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)
"""The keys of the hyperparameters. They may hold any object, and a resume does not need them."""
LIVE = "relight_live_state"
"""The key for the model's tensors that a hook has replaced in `state_dict`, or removed from it."""


def writer(state: dict[str, Any]) -> Writer:
    return functools.partial(formats.torch_save, _with_nested_pickles(state))


def prove_readable(states: Mapping[str, dict[str, Any]]) -> None:
    """End the attempt unless `load` could read these files without running pickled code."""
    with torch.serialization.safe_globals([(_skip_nested_pickle, "pickle.loads")]):
        loadable.prove_readable(
            {name: _with_nested_pickles(state) for name, state in states.items()},
            "Keep plain data and tensors there, or allow pickled code with "
            "fit(..., weights_only=False).",
            lambda _, state: functools.partial(formats.torch_save, state),
        )


def load(file: Path, may_unpickle: bool) -> dict[str, Any]:
    """Load a checkpoint file, with its tensors on the CPU, where Lightning expects them."""
    if may_unpickle:
        return dict(torch.load(file, "cpu", weights_only=False))
    try:
        with torch.serialization.safe_globals([(_skip_nested_pickle, "pickle.loads")]):
            state = formats.load(file, mmap=True)
    except pickle.UnpicklingError as problem:
        named = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        raise CheckpointMismatch(
            f"Loading {file.name} would run pickled code ({named}). "
            "If you trust the run's storage, resume with fit(..., weights_only=False)."
        ) from problem
    return dict(mapped(state, _copied))


def _copied(key: Key, leaf: Any) -> Any:
    """Copy a tensor out of the mapped file, unless it is a weight, which loading copies anyway."""
    is_view = type(leaf) is torch.Tensor and key[0] not in ("state_dict", LIVE)
    return leaf.detach().clone() if is_view else leaf


def _with_nested_pickles(state: dict[str, Any]) -> dict[str, Any]:
    opaque = (key for key in HYPERPARAMETERS if any(formats.unloadable(state.get(key))))
    return state | {key: _NestedPickle(state[key]) for key in opaque}


@dataclass
class _NestedPickle:
    """A pickle inside the file's pickle. Only a load that allows pickled code opens it."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.value),)


def _skip_nested_pickle(pickled: bytes) -> None:
    return None
