"""A pass over a `DataLoader` of a map-style dataset, for `State.batches`.

A resume skips the sampler's indices, and loads no sample for them. Loader workers are seeded for
each batch, so that a batch's augmentations do not depend on the batches that were skipped.
"""

import collections
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

import xxhash
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from relight.training import generators, torch_internals
from relight.training.data.loader import unchanged
from relight.training.data.passes import isolated, length_of


def has_indices(source: Any) -> TypeGuard[DataLoader[Any]]:
    is_plain = isinstance(source, DataLoader) and torch_internals.iterates_plainly(source)
    return is_plain and not isinstance(source.dataset, IterableDataset)


def with_fresh_workers(source: Any) -> Any:
    """Turn persistent workers off in a copy, since a resume cannot restore their generators."""
    if isinstance(source, DataLoader) and source.persistent_workers:
        source = copy.copy(source)
        vars(source)["persistent_workers"] = False
    return source


class IndexedPass:
    """Reads through a loader of its own, which is set up like the user's."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._indices = loader, _Indices(loader)
        self._iterator: Iterator[Any] = iter(())
        self.length = length_of(loader)
        shares = getattr(loader.sampler, "num_replicas", 1)
        self.samples_per_batch = (loader.batch_size or 0) * shares
        self.order = 0

    def skip(self, count: int) -> None:
        loader, self._indices.to_skip = self._loader, count
        fetcher = _Fetcher(
            loader.dataset,
            loader.collate_fn,
            loader.batch_sampler is not None,
            loader.worker_init_fn,
        )
        options = "num_workers", "pin_memory", "timeout", "multiprocessing_context", "generator"
        own = DataLoader(
            fetcher,
            sampler=self._indices,
            batch_size=None,
            collate_fn=unchanged,
            worker_init_fn=_start_worker,
            prefetch_factor=loader.prefetch_factor,
            **{name: getattr(loader, name) for name in options},
        )
        self._iterator = iter(own)
        if count:
            self._indices.begin()
            self.order = self._indices.orders.popleft()

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self.order = self._indices.orders.popleft()
        return batch


class _Indices:
    """Yields the sampler's batches of indices with their numbers. The loader reads it ahead."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.to_skip = 0
        self.orders = collections.deque[int]()
        """The hash of the order so far, at each batch that training has not taken yet."""
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        inner = getattr(self._sampler, "sampler", self._sampler)
        # torch's own samplers draw from the global generator only for their first batch, so they
        # need no isolation.
        modules = type(self._sampler).__module__, type(inner).__module__
        self._is_torchs = all(each.startswith("torch.utils.data.") for each in modules)
        self._hash = xxhash.xxh3_64()
        self._numbered: Iterator[tuple[int, Any]] | None = None

    def begin(self) -> Iterator[tuple[int, Any]]:
        """Start the sampler and skip `to_skip` batches, unless that has been done."""
        if self._numbered is None:
            batches = iter(self._sampler)
            self._numbered = enumerate(batches if self._is_torchs else isolated(batches))
            for _, indices in itertools.islice(self._numbered, self.to_skip):
                self._hash.update(repr(indices).encode())
            self.orders += [self._hash.intdigest()] if self.to_skip else []
        return self._numbered

    def __iter__(self) -> "_Indices":
        return self

    def __next__(self) -> tuple[int, Any]:
        number, indices = next(self.begin())
        self._hash.update(repr(indices).encode())
        self.orders.append(self._hash.intdigest())
        return number, indices


@dataclass
class _Fetcher(Dataset[Any]):
    """Loads a whole batch as one item. A worker seeds its generators by the batch's number."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    start_worker: Callable[[int], object] | None

    def __getitem__(self, numbered: tuple[int, Any]) -> Any:
        number, indices = numbered
        if worker := get_worker_info():
            key = f"{worker.seed - worker.id}/{number}"
            generators.seed_cpu(key)
            for index, generator in enumerate(self._own_generators):
                generators.reseed(generator, f"{key}/{index}")
        if not self.is_batched:
            return self.collate(self.dataset[indices])
        if load_all := getattr(self.dataset, "__getitems__", None):
            return self.collate(load_all(indices))
        return self.collate([self.dataset[index] for index in indices])

    @cached_property
    def _own_generators(self) -> list[Any]:
        return generators.held_by([self.dataset, self.collate])


def _start_worker(number: int) -> None:
    """Make `get_worker_info().dataset` the user's dataset, then call their `worker_init_fn`."""
    worker: Any = get_worker_info()
    fetcher = worker.dataset
    object.__setattr__(worker, "dataset", fetcher.dataset)
    if fetcher.start_worker:
        fetcher.start_worker(number)
