"""`relight.Sampler`, which decides which samples each rank sees at each step.

`relight.training.sampling` maps a step to a position in an epoch, and `permutation` maps that
position to a sample.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from relight.training.data.permutation import permuted
from relight.training.session import current

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


class Sampler:
    """Splits each step's batch over the data-parallel ranks.

    A batch is a pure function of the step: it is the same at any number of workers, and a resume
    finds its place without reading any data. `micro_batches` cuts each rank's share into that many
    parts, for gradient accumulation. If a resume changes the batch size, it goes on at the same
    sample.
    """

    def __init__(
        self,
        size: int,
        global_batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        micro_batches: int = 1,
    ) -> None:
        self.size = _at_least(1, "size", size)
        self.global_batch_size = _at_least(1, "global_batch_size", global_batch_size)
        self.micro_batches = _at_least(1, "micro_batches", micro_batches)
        self.seed = operator.index(seed)
        self.shuffle = shuffle
        if drop_last and self.size < self.global_batch_size:
            raise ValueError(
                f"drop_last leaves no batch: {size} samples are fewer than {global_batch_size}."
            )
        session = current()
        session.data_sizes |= {self.size}
        self._sampling = session.sampling
        self._place = session.sampling.place(self.size, self.global_batch_size, bool(drop_last))
        session.steps_per_epoch = max(session.steps_per_epoch, self._place.steps_from())
        self._rank, self._ranks = session.context.dp_rank, session.context.dp_size

    @property
    def steps_per_epoch(self) -> int:
        self._sampling.has_read_epoch_length = True
        return self._place.steps_from()

    def epoch(self, step: int) -> int:
        """Return the epoch that this step belongs to, counted from 0."""
        return self._place.locate(_at_least(1, "step", step))[0]

    def indices(self, step: int, part: int | None = None) -> list[int]:
        """Return this rank's share of the step's batch, or one micro-batch. It may be empty."""
        share = self._share(self._batch(step), part)
        if not self.shuffle:
            return list(share)
        return permuted(share, self.size, key=f"{self.seed}/{self.epoch(step)}")

    def weight(self, step: int, part: int | None = None) -> float:
        """Return the factor for a mean loss over `indices` that makes all samples count equally."""
        batch = self._batch(step)
        return len(self._share(batch, part)) * self._ranks / len(batch)

    def loader(self, dataset: Any, *, after: int, **options: Any) -> DataLoader[Any]:
        """Return an endless `DataLoader` from step `after + 1` on. It takes the usual options."""
        from relight.training.data.loader import endless_loader

        return endless_loader(self, dataset, _at_least(0, "after", after), options)

    def _batch(self, step: int) -> range:
        """Return the positions of the step's global batch in its epoch's order."""
        _, start = self._place.locate(_at_least(1, "step", step))
        return range(start, min(start + self.global_batch_size, self.size))

    def _share(self, batch: range, part: int | None) -> range:
        share = _piece(batch, self._rank, self._ranks)
        if part is None:
            return share
        if part not in range(self.micro_batches):
            raise ValueError(f"part should be from 0 to {self.micro_batches - 1}, not {part!r}.")
        return _piece(share, part, self.micro_batches)


def _piece(positions: range, index: int, pieces: int) -> range:
    # The first pieces are the larger ones, so that rank 0, which usually reports, is never empty.
    each, extra = divmod(len(positions), pieces)
    start = index * each + min(index, extra)
    return positions[start : start + each + (index < extra)]


def _at_least(minimum: int, name: str, value: int) -> int:
    if not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name} should be a whole number from {minimum} up, not {value!r:.40}.")
    return operator.index(value)
