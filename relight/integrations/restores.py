"""Verifies a framework's restore against checksums taken at the save, as `State` does.

The Lightning and Transformers integrations store the result of `checksums_of` in each checkpoint,
and call `verify` after the framework has loaded it.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from relight.training.session import current, not_exact
from relight.training.state import checksums

Checksums = dict[str, dict[str, str]]
"""Maps the name of the model, and of each optimizer, to the checksums of its tensors by key."""

MODEL = "the model"


def checksums_of(weights: Mapping[str, Any], optimizers: Sequence[Any]) -> Checksums:
    found = {MODEL: checksums.of(weights)}
    for name, optimizer in _named(optimizers).items():
        # `param_groups` is left out, since the user may have changed its settings on purpose.
        found[name] = checksums.of(optimizer.state_dict() | {"param_groups": None})
    return found


def verify(
    saved: Checksums, live: Checksums, model: Any, optimizers: Sequence[Any], is_hooked: bool
) -> None:
    """Raise if a tensor differs from the saved one. Only warn if a hook may have changed it."""
    for name, holder in ({MODEL: model} | _named(optimizers)).items():
        checksums.verify(name, saved.get(name, {}), live[name], holder, is_hooked)


def not_exact_on_this_rank(problem: str) -> None:
    """Call `not_exact`, and warn on any rank. Use it for a problem that rank 0 may not see."""
    not_exact(problem)
    if current().context.rank > 0:
        logging.getLogger("relight").warning("relight: %s", problem)


def _named(optimizers: Sequence[Any]) -> dict[str, Any]:
    """Name the optimizers, except a `ZeroRedundancyOptimizer`: its state needs a collective."""
    return {
        f"optimizer {index}" if index else "the optimizer": optimizer
        for index, optimizer in enumerate(optimizers)
        if not hasattr(getattr(optimizer, "optimizer", optimizer), "consolidate_state_dict")
    }
