"""Reads the training batches through a `Reader`, and keeps the global batch across a resize."""

import contextlib
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from relight.integrations.lightning import internals
from relight.training.data.reader import Reader
from relight.training.global_batch import GlobalBatch
from relight.training.session import current
from relight.training.state import formats


class Fetcher(internals.PrefetchingFetcher):
    """Begins each pass at its first batch, and so always after the hooks of the epoch's start."""

    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__()
        self._trainer = trainer

    def setup(self, combined_loader: Any) -> None:
        super().setup(combined_loader)
        self.load(None)

    def load(self, saved: dict[str, Any] | None) -> None:
        combined = self.combined_loader
        self.reader = Reader(combined, saved and saved["place"], loaders=combined.flattened)
        self._saved, self._before_prefetch = saved or {}, dict[str, Any]()

    def state_dict(self) -> dict[str, Any]:
        if not (self.batches and self.reader.batches):
            return {"place": self.reader.state_dict()}
        # A Ray Dataset counts the prefetched batch as consumed, and will not give it again.
        is_kept = current().has_datasets and not any(formats.unloadable(self.batches))
        return {"place": self._before_prefetch, "prefetched": self.batches if is_kept else []}

    def __iter__(self) -> "Fetcher":
        internals.measure(self.combined_loader)
        self.reset()
        self.iterator = None
        return self

    def begin(self) -> None:
        """Begin the epoch's pass, or go back to the saved place in it."""
        trainer, reader, before = self._trainer, self.reader, self.reader.batches
        reader.begin(trainer.current_epoch, multiple_of=trainer.accumulate_grad_batches)
        counts = trainer.fit_loop.epoch_loop.batch_progress
        if self._saved:  # after a resize, another number of batches leads to the same place
            counts.increment_by(reader.batches - before, counts.is_last_batch)
        self.iterator, self.fetched = reader, counts.current.ready
        self.done = self.length is not None and self.fetched >= self.length
        if reader.has_resumed_itself:
            self.batches = self._saved.get("prefetched", [])
        self._saved = {}
        if self.length is None and not self.batches:  # Lightning prefetches to see the last batch
            self._before_prefetch = reader.state_dict()
            with contextlib.suppress(StopIteration):
                self.batches.append(internals.DataFetcher.__next__(self))

    def __next__(self) -> Any:
        if self.iterator is None:
            self.begin()
        if self.batches:
            self._before_prefetch = self.reader.state_dict()
        return super().__next__()


def keep_global_batch(trainer: Any, saved: tuple[int, ...] | None) -> GlobalBatch:
    """Have the accumulation make up for a resize, and with it the limits that count batches."""
    loader = trainer.fit_loop.fetcher.combined_loader.flattened[0]
    samples = getattr(getattr(loader, "batch_sampler", None), "batch_size", 0)
    ranks = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    batch = GlobalBatch.as_asked(samples, ranks, trainer.accumulate_grad_batches)
    if not saved:
        return batch
    is_scheduled = any(isinstance(c, GradientAccumulationScheduler) for c in trainer.callbacks)
    is_fixed = is_scheduled or not trainer.lightning_module.automatic_optimization
    batch = batch.resumed(GlobalBatch(*saved), "accumulate_grad_batches", is_fixed=is_fixed)
    trainer.accumulate_grad_batches = batch.accumulation
    for name in ("val_check_interval", "limit_train_batches"):
        if type(batches := getattr(trainer, name)) is int and batches:
            setattr(trainer, name, max(batches * batch.accumulation // batch.asked, 1))
    return batch
