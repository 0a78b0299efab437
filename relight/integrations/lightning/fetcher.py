"""Reads the training batches, and returns to the saved place in them after a resume.

A loader whose `state_dict` is complete is given its saved state. Any other loader is started as it
was at the start of the epoch, with the same random generators, and is read again up to the saved
place. `loops.FitLoop` uses this fetcher instead of Lightning's.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypedDict

import lightning.pytorch as pl
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from relight.integrations.lightning import internals, loaders, randomness
from relight.integrations.lightning.inexact import digest, warn
from relight.integrations.lightning.randomness import CpuStates
from relight.training import calls, session
from relight.training.state import formats

MAX_REREAD_BATCHES = 10_000
"""Past this many batches, a stateful loader is given its saved state even if that is incomplete."""


class Start(TypedDict, total=False):
    """The state at the start of an epoch's pass over the data, which a resume can repeat."""

    is_before_hooks: bool
    """Whether the pass began before the epoch-start hooks, as only a fit's first pass does."""
    carried: loaders.Carried
    generators: CpuStates
    first_read_generators: CpuStates
    first_batch: int | None
    """A hash of the first batch, which shows whether a repeated pass gives the same data."""
    first_batch_idx: int
    """The index of the first batch. It is above 0 if a user's `ckpt_path` resumed in mid-epoch."""


class Place(TypedDict):
    """A rank's position in the training data, as a checkpoint stores it."""

    start: Start
    length: int | None
    world_size: int
    states: list[Any]
    read_ahead: list[Any] | None
    """The prefetched batch, which the loaders' states count as read. None if it cannot be saved."""
    carried: loaders.Carried
    forked_generators: CpuStates | None
    workers_draw: bool
    """Whether the loaders' worker processes have drawn random numbers."""


class Fetcher(internals.PrefetchingFetcher):
    """Fetches training batches. With `is_held`, it reads none until it is given a saved place."""

    def __init__(self, trainer: pl.Trainer, is_held: bool) -> None:
        super().__init__()
        self._trainer, self._is_held = trainer, is_held
        self.may_resume_itself = False
        """Whether the dataset may skip the consumed batches by itself, as a Ray dataset can."""
        self._start: Start = {}
        self._forked: CpuStates | None = None
        self._workers = randomness.WorkerWatch()
        self._has_loaded_states = False

    def __iter__(self) -> "Fetcher":
        if self._is_held:
            internals.measure(self.combined_loader)  # Lightning needs the epoch's length now
            self.reset()
            return self
        if self._has_loaded_states:
            self._has_loaded_states = False
            with self._workers.starting_workers(self._loaders):
                loaders.forget_loaded_states(self._loaders)
        self._open()
        self._read_ahead()
        return self

    def note_first_batch_idx(self) -> None:
        self._start["first_batch_idx"] = self._batches_done

    def place(self) -> Place:
        is_kept = not any(formats.unloadable(self.batches))
        return {
            "start": self._start,
            "length": self.length,
            "world_size": self._trainer.world_size,
            "states": [each.state_dict() for each in filter(loaders.is_stateful, self._loaders)],
            # The tensors are cloned, since a view would be saved with its entire storage.
            "read_ahead": (
                apply_to_collection(self.batches, torch.Tensor, torch.clone) if is_kept else None
            ),
            "carried": loaders.capture(self._loaders),
            "forked_generators": self._forked,
            "workers_draw": bool(self._workers.has_drawn),
        }

    def resume_after_epoch(self, place: Place) -> None:
        """Restore the loaders from a save between two epochs, so that they start the next one."""
        self._release(place, place["carried"])
        with self._workers.starting_workers(self._loaders):
            if self._has_same_layout(place):
                loaders.load_after_epoch(self._loaders, place["states"])
            loaders.restore(self._loaders, place["carried"])

    def resume_within_epoch(self, place: Place, start_epoch: Callable[[], None]) -> None:
        """Go to the saved place in an epoch. `start_epoch` calls Lightning's epoch-start hooks."""
        self._release(place, place["start"]["carried"])
        if not self._has_same_layout(place):
            start_epoch()
            self._resume_approximately(place)
            return
        if self._should_load_states(place):
            start_epoch()
            self._load_loader_states(place)
        else:
            self._reread(place, start_epoch)
        self._start, self._forked = place["start"], place["forked_generators"]
        loaders.restore(self._loaders, place["carried"])

    @property
    def _loaders(self) -> list[Any]:
        return self.combined_loader.flattened

    @property
    def _has_only_stateful(self) -> bool:
        return all(map(loaders.is_stateful, self._loaders))

    @property
    def _batches_done(self) -> int:
        return self._trainer.fit_loop.epoch_loop.batch_progress.current.ready

    def _open(self) -> None:
        """Start a pass over the loaders, and record what is needed to repeat it."""
        self._start = {
            "is_before_hooks": not self._start,
            "carried": loaders.capture(self._loaders),
            "generators": randomness.cpu_states(),
            "first_batch_idx": 0,
        }
        self._forked = None
        with self._workers.starting_workers(self._loaders):
            internals.DataFetcher.__iter__(self)
        self.iterator = iter(self._read, None)

    def _read_ahead(self) -> None:
        """Prefetch one batch of a stream, as Lightning does to recognize the last batch."""
        if self.length is None and not self.batches:
            with contextlib.suppress(StopIteration):
                self.batches.append(internals.DataFetcher.__next__(self))

    def _read(self) -> Any:
        is_first = "first_batch" not in self._start
        if is_first:
            self._start["first_read_generators"] = randomness.cpu_states()
            if not loaders.is_ordinary(self._loaders):
                self._forked = randomness.forked(self._trainer.current_epoch)
        batch = self._read_with(self._forked) if self._forked else next(self.combined_loader)
        if is_first:
            self._start["first_batch"] = digest(batch)
        return batch

    def _read_with(self, generators: CpuStates) -> Any:
        """Read a batch with separate generators, so that it can be replayed without the model."""
        model_generators = randomness.cpu_states()
        randomness.set_cpu_states(generators)
        try:
            return next(self.combined_loader)
        finally:
            self._forked = randomness.cpu_states()
            randomness.set_cpu_states(model_generators)

    def _release(self, place: Place, carried: loaders.Carried) -> None:
        self._is_held, self._start = False, place["start"]
        self._workers.has_drawn.fill_(place["workers_draw"])
        if place["workers_draw"] and any(carried["has_workers"]):
            warn(
                f"the persistent workers of {loaders.name(self._loaders)} draw random numbers, "
                "which start afresh. Set persistent_workers=False."
            )

    def _has_same_layout(self, place: Place) -> bool:
        """Return whether the epoch's length, world size and stateful loaders are as saved."""
        stateful = sum(map(loaders.is_stateful, self._loaders))
        saved = place["length"], place["world_size"], len(place["states"])
        return saved == (self.length, self._trainer.world_size, stateful)

    def _should_load_states(self, place: Place) -> bool:
        """Return whether to load the loaders' saved states instead of reading the epoch again."""
        if not self._has_only_stateful:
            return False
        left_out = loaders.left_out_of_states(self._loaders, place["workers_draw"])
        if place["read_ahead"] is None:
            left_out = "the batch that Lightning had read ahead, which is not plain data"
        if left_out and self._batches_done <= MAX_REREAD_BATCHES:
            return False
        if left_out:
            warn(
                f"the state of {loaders.name(self._loaders)} leaves out {left_out}, and "
                f"{self._batches_done} batches are too many to read again. Have the dataset "
                "keep in its state_dict all that it draws from, and give dicts of tensors."
            )
        return True

    def _load_loader_states(self, place: Place) -> None:
        for loader, state in zip(self._loaders, place["states"], strict=True):
            loader.load_state_dict(state)
        self._has_loaded_states = True
        self._open()
        self.batches = place["read_ahead"] or []
        self.fetched = self._batches_done + len(self.batches)
        self._start, self._forked = place["start"], place["forked_generators"]
        self._read_ahead()

    def _reread(self, place: Place, start_epoch: Callable[[], None]) -> None:
        """Start the epoch as it was first started, and read up to the saved place."""
        start = place["start"]
        if start["is_before_hooks"]:
            self._reopen(start)
            start_epoch()
        else:
            start_epoch()
            self._reopen(start)
        if self._has_resumed_itself(start):
            self.batches[:0] = place["read_ahead"] or []
            self.done = not self.batches
            return
        self.fetched += start["first_batch_idx"]
        self._skip(start, self._batches_done - start["first_batch_idx"])
        if self.done or self._start.get("first_batch") != start["first_batch"]:
            warn(
                f"{loaders.name(self._loaders)} gave other batches when this epoch was read "
                "again. Make its data depend only on the seed and the epoch.",
                by_rank=True,
            )
            if self._has_only_stateful:
                self._load_loader_states(place)

    def _has_resumed_itself(self, start: Start) -> bool:
        is_same = self._start.get("first_batch") == start["first_batch"]
        return self.may_resume_itself and self.length is None and not is_same

    def _resume_approximately(self, place: Place) -> None:
        """Go to the same fraction of the epoch, when the data is now split differently."""
        world_size = self._trainer.world_size
        warn(
            f"{loaders.name(self._loaders)} had {place['length'] or 'uncounted'} batches on each "
            f"of {place['world_size']} workers, and has {self.length or 'uncounted'} on each of "
            f"{world_size}. Some samples of this epoch may be repeated or left out."
        )
        if self.length and place["length"]:
            done = self._batches_done * self.length // place["length"]
        else:
            done = self._batches_done * place["world_size"] // world_size
        counts = self._trainer.fit_loop.epoch_loop.batch_progress.current
        counts.reset()
        counts.increment_by(done - done % self._trainer.accumulate_grad_batches)
        self._reopen(place["start"])
        if not self._has_resumed_itself(place["start"]):
            self._skip(place["start"], self._batches_done)

    def _reopen(self, start: Start) -> None:
        with self._workers.starting_workers(self._loaders):
            loaders.restore(self._loaders, start["carried"])
        randomness.set_cpu_states(start["generators"])
        iter(self)

    def _skip(self, start: Start, left: int) -> None:
        """Skip `left` batches. The first is always read, so that its hash can be compared."""
        randomness.set_cpu_states(start["first_read_generators"])
        if left and next(self, None):
            left -= 1
        if not self._workers.has_drawn:
            skipped = loaders.skip_indices(self.combined_loader, left)
            self.fetched, left = self.fetched + skipped, left - skipped
        if left > MAX_REREAD_BATCHES:
            session.warn(
                f"reading {left} batches of {loaders.name(self._loaders)} again, to find its "
                "place. A StatefulDataLoader of torchdata that holds all of its state need not."
            )
        for _ in range(left):
            next(self, None)
            calls.heartbeat()
