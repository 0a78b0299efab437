"""Saves the places of the program's samplers, which `State` is not handed."""

from relight.training.session import Checkpoint, current
from relight.training.state.parts.part import Entry, Part, Snapshot


class SamplersPart(Part):
    is_kept_equal = True

    def __init__(self) -> None:
        super().__init__("relight.samplers", current().sampling)
        self.end_step()

    def snapshot(self) -> Snapshot:
        return Snapshot(None, self.target.state_dict())

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        self.target.restore(entry, checkpoint.step)

    def end_step(self) -> None:
        self._at_boundary = self.snapshot()  # a new sampler or total is no training

    def at_boundary(self) -> Snapshot:
        return self._at_boundary

    def fingerprint(self) -> None:
        return None

    def survives_resize(self, entry: Entry) -> bool:
        return True
