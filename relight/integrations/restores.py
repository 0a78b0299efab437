"""Verifies a framework's restore with checksums from the save, as `State` does."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from relight.training.session import current, not_exact
from relight.training.state import checksums

Checksums = dict[str, dict[str, str]]
"""The checksum of each tensor, for the model and for each optimizer."""

MODEL = "the model"


def checksums_of(weights: Mapping[str, Any], optimizers: Sequence[Any]) -> Checksums:
    found = {MODEL: checksums.of(weights)}
    for name, optimizer in _named(optimizers).items():
        # The groups hold settings, which the program may have changed on purpose.
        found[name] = checksums.of(optimizer.state_dict() | {"param_groups": None})
    return found


def verify(
    saved: Checksums, live: Checksums, model: Any, optimizers: Sequence[Any], is_hooked: bool
) -> None:
    """Raise if a tensor differs. If the program's hooks may have changed it, only say so."""
    for name, holder in ({MODEL: model} | _named(optimizers)).items():
        checksums.verify(name, saved.get(name, {}), live[name], holder, is_hooked)


def not_exact_on_this_rank(problem: str) -> None:
    """Like `not_exact`, for a problem that rank 0 may not see, and so would not warn of."""
    not_exact(problem)
    if current().context.rank > 0:
        logging.getLogger("relight").warning("relight: %s", problem)


def _named(optimizers: Sequence[Any]) -> dict[str, Any]:
    """The optimizers, but for a `ZeroRedundancyOptimizer`, whose state takes a collective."""
    return {
        f"optimizer {index}" if index else "the optimizer": optimizer
        for index, optimizer in enumerate(optimizers)
        if not hasattr(getattr(optimizer, "optimizer", optimizer), "consolidate_state_dict")
    }
