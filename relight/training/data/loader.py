"""Builds the `DataLoader` that `Sampler.loader` returns.

The global generators are seeded anew for each sample, so a batch and its random augmentation depend
only on the step, and not on the loader's worker processes or on where the run resumed.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from relight.training import generators

DECIDED_BY_THE_SAMPLER = frozenset(
    {"batch_sampler", "batch_size", "drop_last", "generator", "in_order", "sampler", "shuffle"}
)


class StepSampler(Protocol):
    """What a loader needs of `relight.Sampler`."""

    seed: int
    micro_batches: int

    def epoch(self, step: int) -> int: ...

    def indices(self, step: int, part: int | None = None) -> list[int]: ...


def endless_loader(
    sampler: StepSampler, dataset: Any, after: int, options: dict[str, Any]
) -> DataLoader[Any]:
    if taken := sorted(DECIDED_BY_THE_SAMPLER & options.keys()):
        raise ValueError(f"the Sampler decides {', '.join(taken)}: leave it out of loader().")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"loader() needs dataset[index], which {type(dataset).__name__} lacks.")
    collate = options.pop("collate_fn", None) or default_collate
    return DataLoader(
        Batches(sampler, dataset, collate),
        sampler=_MicroBatchKeys(after, sampler.micro_batches),
        batch_size=None,
        collate_fn=unchanged,
        # Without its own generator, iter() would draw from the global one, and dropout would differ
        # after a resume.
        generator=torch.Generator(),
        **options,
    )


@dataclass(frozen=True)
class _MicroBatchKeys:
    """Yields `(step, micro-batch index)` without end, starting with the step after `after`."""

    after: int
    micro_batches: int

    def __iter__(self) -> Iterator[tuple[int, int]]:
        for step in itertools.count(self.after + 1):
            for part in range(self.micro_batches):
                yield step, part


@dataclass(frozen=True)
class Batches(Dataset[Any]):
    """A dataset whose items are collated micro-batches, keyed by `(step, micro-batch index)`."""

    sampler: StepSampler
    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, key: tuple[int, int]) -> Any:
        step, part = key
        indices = self.sampler.indices(step, part)
        with generators.preserved():
            # A collate function cannot take an empty list. For an empty share, collate sample 0 to
            # get the batch's structure, and then remove that sample.
            batch = self.collate([self._sample(index, step) for index in indices or [0]])
        return batch if indices else _emptied(batch)

    def _sample(self, index: int, step: int) -> Any:
        generators.seed_cpu(f"{self.sampler.seed}/{self.sampler.epoch(step)}/{index}")
        return self.dataset[index]


def _emptied(batch: Any) -> Any:
    """Return an empty batch with the same structure as this collated batch of one sample."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch[:0] if batch.ndim else batch
    if isinstance(batch, Mapping):
        return {key: _emptied(value) for key, value in batch.items()}
    if not isinstance(batch, list | tuple):
        return batch
    if all(isinstance(item, str | bytes | int | float) for item in batch):
        return batch[:0]
    return getattr(batch, "_make", type(batch))(map(_emptied, batch))


def unchanged(batch: Any) -> Any:
    return batch
