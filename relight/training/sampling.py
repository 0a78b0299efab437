"""Keeps each `Sampler`'s place in its data when its batch size changes at a resume.

Step numbers never go back. After a change they therefore differ from those of a run that had the
new batch size from its start, and a `SamplerPlace` holds that difference as its shift. A total
number of steps that the program computes from the new batch size assumes such a run, so the shift
is added to the total too. The session owns one `Sampling`, which `State` saves through
`SamplersPart`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class SamplerPlace:
    """Maps steps to positions in the data, for one dataset size and batch size."""

    size: int
    batch: int
    drop_last: bool
    changed_at: int = 0
    """The last step that had another batch size."""
    shift: int = 0
    """How far the step numbers are ahead of a run that always had this batch size."""
    epoch: int = 0
    """The epoch in which the batch size changed."""
    offset: int = 0
    """The number of samples that is added to each batch's start during the rest of that epoch."""

    def steps_from(self, start: int = 0) -> int:
        """Return how many batches an epoch has from sample position `start` on."""
        full_batches, rest = divmod(self.size - start, self.batch)
        return full_batches + (rest > 0 and not self.drop_last)

    def locate(self, step: int) -> tuple[int, int]:
        """Return the step's epoch, and the position in that epoch at which its batch starts."""
        is_shifted = step >= self.changed_at  # A validation pass may ask for earlier steps.
        epoch, index = divmod(max(step - 1 - self.shift * is_shifted, 0), self.steps_from())
        offset = self.offset if is_shifted and epoch == self.epoch else 0
        return epoch, max(index * self.batch + offset, 0)

    def go_on_from(self, old: "SamplerPlace", step: int) -> None:
        """Shift this place so that `step + 1` starts at the same sample as it does in `old`."""
        self.epoch, start = old.locate(step + 1)
        steps_past = self.steps_from() - self.steps_from(start)
        self.changed_at, self.offset = step, start - steps_past * self.batch
        self.shift = step - self.epoch * self.steps_from() - steps_past


@dataclass
class Sampling:
    """The places of one attempt's samplers, which may be made before or after its `State`."""

    has_read_epoch_length = False
    _places: list[SamplerPlace] = field(default_factory=list)
    _saved: list[SamplerPlace] = field(default_factory=list)
    """The places from the checkpoint that no sampler has claimed yet."""
    _step: int = 0
    """The step of the restored checkpoint, or 0 if there is none."""
    _total: int = 0
    """The last total that the program gave to `steps`."""
    _shift: int = 0
    """The number of steps that is added to each total."""
    _former_shift: int = 0
    """The value of `_shift` in the restored checkpoint."""
    _change: tuple[SamplerPlace, SamplerPlace] | None = None
    """The training sampler's place before and after a change, until the first loop begins."""

    def place(self, size: int, batch: int, drop_last: bool) -> SamplerPlace:
        """Return the place for a new sampler. A sampler that is remade each epoch reuses it."""
        for each in self._places:
            if (each.size, each.batch, each.drop_last) == (size, batch, drop_last):
                return each
        self._places.append(place := SamplerPlace(size, batch, drop_last))
        self._continue_saved(place)
        return place

    def state_dict(self) -> dict[str, Any]:
        places = [vars(each).copy() for each in (*self._places, *self._saved)]
        return {"places": places, "total": self._total, "shift": self._shift} if places else {}

    def restore(self, saved: dict[str, Any], step: int) -> None:
        if "places" in saved and not self._step:
            self._saved, self._step = [SamplerPlace(**each) for each in saved["places"]], step
            self._total, self._shift = saved["total"], saved["shift"]
            self._former_shift = self._shift
            for each in self._places:
                self._continue_saved(each)

    def last_step(self, total: int, say: Callable[[str], None]) -> int:
        """Return the step at which a loop of `total` steps ends, and `say` if the batch changed."""
        if self._change:
            (old, new), self._change = self._change, None
            if self._shift or self._follows_batch_size(total, old, new):
                self._shift = new.shift
            say(
                f"the Sampler's batch size has changed: {old.batch} -> {new.batch}. It goes on at "
                f"the same sample, and the loop of {total} steps ends at step {total + self._shift}"
            )
        self._total = total
        return total + self._shift

    def recounted(self, steps: int) -> int:
        """Convert a scheduler's step count to what it would be had the batch size never changed."""
        # A count that is no higher than the number of epochs is taken to count epochs.
        if self._shift == self._former_shift or steps <= self._training_place().epoch + 1:
            return steps
        return round(steps * (self._step - self._shift) / max(self._step - self._former_shift, 1))

    def _follows_batch_size(self, total: int, old: SamplerPlace, new: SamplerPlace) -> bool:
        """Whether the total stands for a number of epochs or of samples, and not of steps."""
        is_epochs = total % new.steps_from() == self._total % old.steps_from() == 0
        samples_apart = abs(total * new.batch - self._total * old.batch)
        is_same = samples_apart < max(old.batch, new.batch) or (
            is_epochs and total // new.steps_from() == self._total // old.steps_from()
        )
        return total != self._total and (is_same or (is_epochs and self.has_read_epoch_length))

    def _training_place(self) -> SamplerPlace:
        """Return the training sampler's place, taken to be the first with the largest dataset."""
        return max((*self._places, *self._saved), key=lambda each: each.size)

    def _continue_saved(self, place: SamplerPlace) -> None:
        """Continue a new place from a saved place with the same dataset size, if there is one."""
        alike = [each for each in self._saved if each.size == place.size]
        if not alike:
            return
        old = next((each for each in alike if each.batch == place.batch), alike[0])
        self._saved.remove(old)
        if (old.batch, old.drop_last) == (place.batch, place.drop_last):
            vars(place).update(vars(old))
        elif place is self._training_place():
            place.go_on_from(old, self._step)
            self._change = old, place
        # Shift another sampler only after its first epoch, whose steps a validation pass reuses.
        elif self._step > place.steps_from():
            place.go_on_from(old, self._step)
