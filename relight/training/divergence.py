"""Keeps weights that are no longer finite from displacing the last good checkpoint."""

import cmath
from collections.abc import Iterable
from typing import Any

from relight.schema.errors import Diverged
from relight.training.session import current

NAMES_SHOWN = 3


def refuse_if_diverged(weights: Iterable[tuple[str, Any]], step: int, last_saved: int) -> None:
    """Raise `Diverged` on every rank if any rank's weights are not finite. Every rank calls it."""
    by_identity: dict[int, tuple[str, Any]] = {}
    for name, tensor in weights:
        by_identity.setdefault(id(tensor), (name, tensor))
    if not by_identity:
        return
    names = _from_any_rank(_not_finite(dict(by_identity.values())))
    if not names:
        return
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    kept = (
        f"The last finite checkpoint is at step {last_saved}: go on from it"
        if last_saved
        else "There is no finite checkpoint: start again"
    )
    raise Diverged(
        f"Training diverged: at step {step} there is NaN or infinity in "
        f"{', '.join(names[:NAMES_SHOWN])}{more}, so nothing was saved. {kept} with other "
        f"settings, as in `relight resume {current().context.run_id} --set config.lr=...`."
    )


def _not_finite(weights: dict[str, Any]) -> list[str]:
    import torch

    from relight.training.shards import local

    pieces = {
        name: local(tensor)
        for name, tensor in weights.items()
        if not torch.nn.parameter.is_lazy(tensor) and not tensor.is_meta
    }
    # A sum reads the memory once and allocates nothing, where isfinite() makes several passes.
    # All sums are started before any is read, so that a GPU is waited for once.
    sums = {
        name: piece.sum()
        for name, piece in pieces.items()
        if piece.is_complex() or (piece.is_floating_point() and piece.element_size() > 1)
    }
    suspects = [name for name, total in sums.items() if not cmath.isfinite(total.item())]
    return [name for name in suspects if not pieces[name].isfinite().all()]  # a sum may overflow


def _from_any_rank(names: list[str]) -> list[str]:
    import torch
    import torch.distributed as dist

    if not dist.is_initialized() or dist.get_world_size() == 1:
        return names
    device = "cpu" if "gloo" in dist.get_backend_config() else "cuda"
    culprit = torch.tensor(dist.get_rank() if names else -1, device=device)
    dist.all_reduce(culprit, dist.ReduceOp.MAX)
    if culprit < 0:
        return []
    shared = [names]
    dist.broadcast_object_list(shared, src=int(culprit))
    return shared[0]
