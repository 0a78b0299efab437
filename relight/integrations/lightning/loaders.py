"""Knows what each kind of data loader keeps between epochs, and what its `state_dict` leaves out.

`fetcher` uses this for the training loaders, and `loops` for the validation loaders.
"""

import sys
from collections.abc import Sequence
from typing import Any, TypedDict

from lightning.pytorch.utilities.combined_loader import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from relight.integrations.lightning import internals, randomness
from relight.training import datasets_internals, generators, torch_internals

LIBRARIES = ("torch.", "torchdata.", "lightning.")
FIXED_ORDERS = ("SequentialSampler", "DistributedSampler")


class Carried(TypedDict):
    """The state that loaders carry from one epoch into the next, outside any `state_dict`."""

    own_generators: dict[str, Any]
    has_workers: list[bool]
    """For each loader, whether its persistent workers are running."""


def capture(loaders: Sequence[Any]) -> Carried:
    return {
        "own_generators": randomness.capture_own(loaders),
        "has_workers": [_has_persistent_workers(loader) for loader in loaders],
    }


def restore(loaders: Sequence[Any], carried: Carried) -> None:
    # A loader draws a seed when it starts its workers. Persistent workers that were running at the
    # save are started now, so that the next epoch does not draw an extra seed.
    for loader, had_workers in zip(loaders, carried["has_workers"], strict=False):
        if had_workers and _is_persistent(loader) and not _has_persistent_workers(loader):
            iter(loader)
    randomness.restore_own(loaders, carried["own_generators"])


def name(loaders: Sequence[Any]) -> str:
    return " and ".join(
        f"the {type(loader).__name__} over {type(loader.dataset).__name__}"
        if hasattr(loader, "dataset")
        else f"the loader {type(loader).__name__}"
        for loader in loaders
    )


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_ordinary(loaders: Sequence[Any]) -> bool:
    """Return whether there is just one loader, whose order is fixed once it has given a batch."""
    loader = loaders[0]
    if len(loaders) > 1 or not isinstance(loader, DataLoader):
        return False
    samplers = [s for s in (_sampler(loader), loader.batch_sampler) if s is not None]
    return not isinstance(loader.dataset, IterableDataset) and all(
        type(each).__module__.startswith(LIBRARIES) for each in (loader, *samplers)
    )


def skip_indices(combined: CombinedLoader, count: int) -> int:
    """Skip up to `count` batches without loading their samples. Return the number skipped."""
    loader = combined.flattened[0]
    if not is_ordinary(combined.flattened) or is_stateful(loader):
        return 0
    # The loader's workers have already been sent the next indices, so those batches must be read.
    skipped = max(count - loader.num_workers * (loader.prefetch_factor or 0), 0)
    internals.skip_indices(combined, skipped)
    return skipped


def load_after_epoch(loaders: Sequence[Any], states: list[Any]) -> None:
    """Load the states that were saved after an epoch, so that the loaders start the next epoch."""
    for loader, state in zip(filter(is_stateful, loaders), states, strict=True):
        if not _is_hugging_face(loader):
            loader.load_state_dict(state)
            if type(loader).__module__.startswith("torchdata."):
                iter(loader)  # uses up the rest of the saved epoch, which is empty


def forget_loaded_states(loaders: Sequence[Any]) -> None:
    """Clear a Hugging Face stream's loaded state, or every later epoch would start from it."""
    for loader in filter(_is_hugging_face, loaders):
        loader.dataset.load_state_dict({})
        if _has_persistent_workers(loader):
            CombinedLoader(loader).reset()  # ends the workers
            with generators.preserved():
                iter(loader)


def left_out_of_states(loaders: Sequence[Any], workers_draw: bool) -> str | None:
    """Describe something that an exact resume needs and the loaders' states lack, if anything."""
    return next(filter(None, (_left_out(loader, workers_draw) for loader in loaders)), None)


def _left_out(loader: Any, workers_draw: bool) -> str | None:
    if not isinstance(loader, DataLoader):
        return None
    if loader.num_workers and workers_draw:
        return "the random generators of its workers"
    if _is_hugging_face(loader) and max(datasets_internals.shuffle_buffers(loader.dataset)) > 1:
        return "the shuffle buffer of its dataset"
    if isinstance(loader.dataset, IterableDataset):
        return None if is_stateful(loader.dataset) else "its dataset, which has no state_dict"
    kind = type(sampler := _sampler(loader))
    if is_stateful(sampler) or kind.__name__ in FIXED_ORDERS or "torchdata" in kind.__module__:
        return None
    return f"the order of its {kind.__name__}"


def _sampler(loader: DataLoader[Any]) -> Any:
    if loader.batch_sampler is None:
        return loader.sampler
    return getattr(loader.batch_sampler, "sampler", loader.batch_sampler)


def _is_persistent(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers


def _has_persistent_workers(loader: Any) -> bool:
    return _is_persistent(loader) and torch_internals.current_iterator(loader) is not None


def _is_hugging_face(loader: object) -> bool:
    stream = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    return isinstance(getattr(loader, "dataset", None), stream)
