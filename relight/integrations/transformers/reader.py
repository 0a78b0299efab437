"""Tracks a rank's place in the training data, and returns to it after a resume.

Reading draws random numbers: for the order, for the seeds of loader workers, and in datasets and
collators. A loader that Accelerate has prepared also reads one batch ahead, so a step's first batch
was made during the previous step. A place therefore holds the generators' states from the start of
the epoch and from before the reads of the last two steps. A resume reads those batches again with
the same states.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch
import xxhash
from accelerate import skip_first_batches  # type: ignore[import-untyped]
from accelerate.data_loader import DataLoaderDispatcher  # type: ignore[import-untyped]
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import has_length

from relight.integrations.restores import not_exact_on_this_rank
from relight.integrations.transformers import internals, weights
from relight.training import calls, generators
from relight.training.generators import Generators
from relight.training.session import not_exact


@dataclass
class Place:
    """A rank's position in the training data, as a checkpoint stores it."""

    epoch: int = 0
    batches: int = 0
    """How many of the epoch's batches have been trained on."""
    at_epoch_start: Generators | None = None
    marks: dict[int, Generators] = field(default_factory=dict)
    """The generators' states before a read, keyed by the number of batches read until then."""
    digest: str | None = None
    """A hash of the next step's batches, if they had been read."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Place":
        marks = {int(key): mark for key, mark in fields["marks"].items()}
        return replace(cls(**fields), marks=marks)


class Reader:
    """Reads each step's batches for `Checkpointer`. `state` is a saved `state_dict`, or None."""

    def __init__(self, trainer: Trainer, state: dict[str, Any] | None) -> None:
        self._trainer: Any = trainer
        self._name = f"train_dataset ({type(trainer.train_dataset).__name__})"
        self._state = state
        self._layout: dict[str, Any] = {}
        self._steps_per_epoch = 1
        self._place = Place()
        self._last_read: list[Any] = []
        """The batches of the latest read, which `_place` does not count yet."""
        self._is_exhausted = False
        self._is_first_epoch = self._is_first_read = True
        self._own_iterator: Iterator[Any] | None = None
        self.saved: Place | None = None
        """The place to resume at. It is None if the Trainer is left to find the place itself."""

    @property
    def epoch(self) -> int:
        return self._place.epoch

    @property
    def is_replaying(self) -> bool:
        return bool(self.saved and self.saved.marks)

    def plan(self, loader: Any, steps_per_epoch: int) -> None:
        """Decide whether the saved place is still valid for this loader, and warn if it is not."""
        args = self._trainer.args
        self._steps_per_epoch = steps_per_epoch
        self._layout = {
            "workers": args.world_size,
            "batch size": args.train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "batches in an epoch": len(loader) if has_length(loader) else None,
        }
        if self._state is None:
            return
        before = self._state["layout"]
        changes = [f"{k} {before[k]} -> {v}" for k, v in self._layout.items() if before[k] != v]
        if changes:
            self._warn(f"its batches have changed ({', '.join(changes)})")
        elif args.ignore_data_skip:
            self._warn("ignore_data_skip is set: turn it off")
        else:
            self.saved = Place.from_json(self._state["place"])
            if getattr(loader, "persistent_workers", False):
                self._warn("persistent workers keep generators of their own: turn them off", "may")
            if not getattr(loader, "in_order", True):
                self._warn("dataloader_in_order is off: turn it on", "may")

    def begin_training(self) -> None:
        place = self.saved or Place(*self._default_place(self._trainer.state.global_step))
        self._place = replace(place, marks=dict(place.marks), digest=None)
        self._last_read, self._own_iterator = [], None
        self._is_first_epoch = self._is_first_read = True

    def begin_epoch(self) -> None:
        if not self._is_first_epoch:
            self._place, self._last_read = Place(self._place.epoch + 1), []
            self._own_iterator = self.saved = None
        self._is_first_epoch = self._is_exhausted = False
        self._place.at_epoch_start = self._place.at_epoch_start or generators.capture()

    def read(self, get_batches: Callable[[Iterator[Any]], Any], iterator: Iterator[Any]) -> Any:
        """Read a step's batches with `get_batches`, whose result begins with the list of them."""
        if self._is_exhausted:  # after a stream's end the Trainer asks up to `max_steps` more times
            return get_batches(iter(()))
        expected = None
        if self.saved and self._is_first_read:
            expected = self.saved.digest
            self._own_iterator = self._replay(self.saved) if self.is_replaying else None
        self._is_first_read = False
        self._place = self._next_place()
        result = get_batches(iterator if self._own_iterator is None else self._own_iterator)
        self._last_read = result[0]
        self._is_exhausted = not self._last_read
        if expected and expected != _digest(self._last_read):
            not_exact_on_this_rank(
                f"{self._name} will not go on as in an unbroken run: read again, it gave other "
                "batches. Either the data has changed, or it, its sampler or the collator keeps "
                "state: derive that from the epoch in set_epoch(), or use the global generators."
            )
        return result

    def state_dict(self, *, between_steps: bool) -> dict[str, Any]:
        """Return the place before the latest read, or with `between_steps` the place after it."""
        if not between_steps:
            place = replace(self._place, digest=_digest(self._last_read))
        elif self._has_finished_epoch():
            place = Place(self._place.epoch + 1, at_epoch_start=generators.capture())
        else:
            place = self._next_place()
        if place.batches and internals.overrides(self._trainer, "get_resumed_dataloader"):
            place = replace(place, marks={})  # the subclass finds the place, so there is no replay
        return {"layout": self._layout, "place": vars(place)}

    def _next_place(self) -> Place:
        """Return the place after the latest read, with only the marks that a replay needs."""
        place = self._place
        batches = place.batches + len(self._last_read)
        kept = place.marks
        if self._last_read:
            kept = {index: kept[index] for index in kept if index in (0, place.batches)}
        return replace(place, batches=batches, marks=kept | {batches: generators.capture()})

    def _has_finished_epoch(self) -> bool:
        return bool(
            self._is_exhausted
            or self._trainer.control.should_epoch_stop
            or self._place.batches + len(self._last_read) == self._layout["batches in an epoch"]
        )

    def _default_place(self, step: int) -> tuple[int, int]:
        """Return the epoch and batch at which the Trainer would resume by itself.

        The Trainer treats a stream as one endless epoch.
        """
        args = self._trainer.args
        epoch, steps = divmod(step, self._steps_per_epoch)
        return epoch, 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps

    def _replay(self, place: Place) -> Iterator[Any]:
        """Return an iterator that is at the saved place, and restore the generators to match."""
        loader = self._trainer.callback_handler.train_dataloader
        _set_epoch(loader, place.epoch)
        last_step_began = max((index for index in place.marks if index < place.batches), default=0)
        # Start one batch earlier, so that the loader is reading ahead when that step begins.
        skipped = last_step_began - 1 if last_step_began > 1 and _can_skip(loader) else 0
        if skipped:
            loader = skip_first_batches(loader, skipped)
            _set_epoch(loader, place.epoch)  # in older releases of Accelerate the copy starts at 0
        generators.restore(place.at_epoch_start or {})
        iterator: Iterator[Any] = iter(loader)
        for index in range(skipped, place.batches):
            if mark := place.marks.get(0 if index == skipped else index):
                generators.restore(mark)
            next(iterator, None)
            calls.heartbeat()
        generators.restore(place.marks[place.batches])
        return iterator

    def _warn(self, cause: str, verb: str = "will") -> None:
        not_exact(f"{self._name} {verb} not go on as in an unbroken run: {cause}.")


def _set_epoch(loader: Any, epoch: int) -> None:
    """Set the loader's epoch, as the Trainer does only for the copy in which it skips batches."""
    inner_sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
    for target in (loader, inner_sampler):
        if target is not None and hasattr(target, "set_epoch"):
            target.set_epoch(epoch)


def _can_skip(loader: Any) -> bool:
    """Return whether batches can be skipped by their indices, without being read."""
    if not isinstance(loader, DataLoader) or isinstance(loader, DataLoaderDispatcher):
        return False
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return False
    if loader.num_workers == 0:
        return True
    # A loader worker's generators cannot be set from here, so skipping is exact only if the data
    # draws no random numbers. The test for that also runs in a loader worker, since a dataset may
    # open files that a later fork must not inherit.
    trial = functools.partial(_is_random, loader.dataset, loader.collate_fn)
    context = loader.multiprocessing_context
    options = {"multiprocessing_context": context, "worker_init_fn": loader.worker_init_fn}
    indices: Any = [0]
    return not next(iter(DataLoader(indices, num_workers=1, collate_fn=trial, **options)))


def _is_random(dataset: Any, collate: Callable[[list[Any]], Any], indices: list[int]) -> bool:
    """Return whether making a batch draws random numbers, or gives two different results."""
    before = generators.capture()
    try:
        made = {_digest(collate([dataset[index] for index in indices])) for _ in range(2)}
    except Exception:  # it may need other indices or a full batch, and not skipping is safe
        logging.getLogger(__name__).debug("The data is taken to be random", exc_info=True)
        return True
    return len(made) > 1 or generators.capture() != before


def _digest(batches: Any) -> str:
    digest = xxhash.xxh3_64()

    def add(value: Any) -> None:
        match value:
            case torch.Tensor() if value.layout == torch.strided and not value.is_nested:
                digest.update(weights.raw(value))
            case numpy.ndarray() if not value.dtype.hasobject:
                digest.update(value.tobytes())
            case str() | bytes() | int() | float():
                digest.update(repr(value).encode())
            case Mapping():
                add([value[key] for key in sorted(value, key=str)])
            case list() | tuple():
                for item in value:
                    add(item)

    add(batches)
    return digest.hexdigest()
