"""Warns of plain attributes of a module or callback that training changes and a resume loses.

`SetUp` saves a summary of each changed attribute, and compares it after a resume. The values are
not restored, since a flag such as `is_initialized` may stand for work that has to be done again.
"""

from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch

from relight.training.session import not_exact
from relight.training.state.fingerprints import fingerprint

LIGHTNING_ATTRIBUTES = frozenset(vars(pl.LightningModule()))

Summaries = dict[str, int]
"""Maps `Class.attribute` to a number that summarizes the attribute's value."""


def summaries(trainer: pl.Trainer) -> Summaries:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    found = {
        f"{type(holder).__name__}.{name}": _summary(value)
        for holder in (trainer.lightning_module, *filter(_is_user_callback, callbacks))
        for name, value in vars(holder).items()
        if name not in LIGHTNING_ATTRIBUTES
    }
    return {name: summary for name, summary in found.items() if summary is not None}


def changed(trainer: pl.Trainer, at_start: Summaries) -> Summaries:
    """Return the attributes that have changed. New ones are omitted: they are set before use."""
    now = summaries(trainer)
    return {name: value for name, value in now.items() if at_start.get(name, value) != value}


def warn_if_lost(trainer: pl.Trainer, saved: Summaries) -> None:
    now = summaries(trainer)
    if lost := [name for name, value in saved.items() if now.get(name) != value]:
        not_exact(
            f"training had changed {', '.join(lost)}, which no checkpoint holds. If later steps "
            "depend on that, this resume is not exact: keep it in a buffer, or through "
            "on_save_checkpoint and on_load_checkpoint, or in a callback's state_dict."
        )


def _is_user_callback(callback: pl.Callback) -> bool:
    """Return whether the callback is the user's. No step depends on those of Lightning itself."""
    kinds = set(type(callback).__mro__) - {pl.Callback}
    return not any(kind.__module__.startswith("lightning.") for kind in kinds)


def _summary(value: Any) -> int | None:
    """Return a number that reveals a change, or None. Each save calls this, so it must be quick."""
    if isinstance(value, list | tuple | set | dict):
        return len(value)
    if value is None or isinstance(value, int | float | np.generic | np.ndarray | torch.Tensor):
        return fingerprint(value)
    return None
