"""Keeps a framework's global batch across a resize, by changing its gradient accumulation."""

from typing import NamedTuple

from relight.training.session import changed_on_purpose, not_exact


class GlobalBatch(NamedTuple):
    """How the samples of one step are made up. A checkpoint stores this as a plain tuple."""

    samples: int
    """The samples in one rank's batch, or 0 if that is unknown."""
    ranks: int
    """The number of ranks that split the data."""
    asked: int
    """The accumulation that the program has asked for."""
    accumulation: int
    wanted: int
    """The size that the run began with, or that the user has set since."""

    @classmethod
    def as_asked(cls, samples: int, ranks: int, accumulation: int) -> "GlobalBatch":
        return cls(samples, ranks, accumulation, accumulation, samples * ranks * accumulation)

    @property
    def per_batch(self) -> int:
        return self.samples * self.ranks

    @property
    def size(self) -> int:
        return self.per_batch * self.accumulation

    def resumed(self, saved: "GlobalBatch", option: str, *, is_fixed: bool) -> "GlobalBatch":
        """Return this batch with the accumulation that makes up for a resize, if there is one.

        `option` is the framework's name for the accumulation, and `is_fixed` says that it cannot be
        changed. If the user has changed the accumulation or only the batch size, their values win.
        """
        if not (self.size and saved.size):
            return self
        has_new_batch_size = self.ranks == saved.ranks and self.samples != saved.samples
        is_users_choice = has_new_batch_size or self.asked != saved.asked
        batch = self if is_users_choice else self._replace(wanted=saved.wanted)
        needed, rest = divmod(batch.wanted, self.per_batch)
        if needed != self.asked and not (rest or is_fixed):
            batch = batch._replace(accumulation=needed)
            changed_on_purpose(
                f"{option} is {needed} in place of {self.asked}, so that a step still takes "
                f"{batch.size} samples."
            )
        if batch.size != saved.size:
            not_exact(f"a step takes {batch.size} samples over all ranks, and took {saved.size}.")
        return batch
