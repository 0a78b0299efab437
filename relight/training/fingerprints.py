"""Tells cheaply whether a state dict has changed."""

import sys
from typing import Any

from relight.training.trees import leaves

SAMPLES = 64
"""The elements that are read of a tensor or an array, at even distances."""


def fingerprint(state: Any) -> int:
    """Comparable within one process."""
    return hash(repr([(key, _sampled(leaf)) for key, leaf in leaves(state)]))


def _sampled(leaf: Any) -> Any:
    if (torch := sys.modules.get("torch")) and isinstance(leaf, torch.Tensor):
        from relight.training.shards import local

        if torch.nn.parameter.is_lazy(leaf) or leaf.is_meta:
            return None
        if leaf.layout != torch.strided or leaf.is_quantized:
            return leaf.shape
        leaf = local(leaf)
    elif not ((numpy := sys.modules.get("numpy")) and isinstance(leaf, numpy.ndarray)):
        return leaf
    flat = leaf.reshape(-1)
    return flat[:: len(flat) // SAMPLES + 1].tolist()
