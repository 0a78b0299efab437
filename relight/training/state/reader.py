"""Reads the data for `State.batches`, and keeps the place in it.

The place is a count of batches in the `Position`, and a mark of the generators at the start of the
pass. A resume rewinds to the mark, so that a shuffle comes out the same, and skips that many
batches.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from relight.training.data.passes import Pass, PlainPass
from relight.training.session import current, not_exact
from relight.training.state.parts.part import Part
from relight.training.state.place import PlacePart
from relight.training.state.position import Position
from relight.training.state.progress import Progress
from relight.training.state.resume import Resume
from relight.training.state.variables import scopes
from relight.training.state.variables.variables import Variables

NOTES = "order", "samples_per_batch", "iterator"


class Reader:
    def __init__(
        self, parts: Sequence[Part], progress: Progress, variables: Variables, place: PlacePart
    ) -> None:
        self._parts, self._progress, self._variables, self._place = (
            parts,
            progress,
            variables,
            place,
        )
        self._pass: Pass | None = None
        self._spanning: Any = None
        """An iterator that was made before the epochs, so that one pass over it spans them all."""

    @property
    def left(self) -> int | None:
        """How many batches the pass has left, if that is known."""
        if not self._pass or self._pass.length is None or self._spanning is not None:
            return None
        return max(self._pass.length - self._progress.position.batches, 0)

    def open(
        self,
        source: Iterable[Any],
        pending: Resume | None,
        arrive: Callable[[bool], None],
        *,
        is_in_epochs: bool,
    ) -> None:
        """Begin a pass, or go on with the checkpoint's.

        `arrive` finishes a pending resume. It must come after the skipping, which draws random
        numbers, but before a new pass begins, which must draw from the restored generators.
        """
        if source is self._spanning:
            arrive(True)
            return
        self._spanning, self._pass = None, self._pass_over(source)
        done = self._batches_done(pending)
        if done:
            done = self._skip(self._pass, done, source)
        self._set_batches(done)
        if not done:
            self._forget_pass()
        arrive(self.left != 0 and not self._progress.is_over)
        if not done:
            self._place.mark("pass")
            self._begin(self._pass, 0)
        self._place.notes["samples_per_batch"] = self._pass.samples_per_batch
        is_iterator = hasattr(type(source), "__next__") and not self._keeps_own_place(source)
        if is_in_epochs and is_iterator and (label := self._variables.set_up_label(source)):
            self._spanning, self._place.notes["iterator"] = source, label

    def take_up_iterator(self, position: Position) -> None:
        """Bring an iterator that spans the epochs to its place, before variables are restored."""
        if variable := self._variables.find(self._place.notes.get("iterator", "")):
            self._spanning, self._pass = variable.start, pass_over(variable.start)
            self._place.rewind_to("pass")
            self._begin(self._pass, position.batches)

    def take(self) -> list[Any]:
        """Return the next batch in a list, or an empty list at the end of the pass.

        The caller pops the batch as it yields it, so that no frame of ours keeps the batch alive.
        """
        assert self._pass
        try:
            with self._progress.iterators.reading_for_state():
                taken = [next(self._pass)]
        except StopIteration:
            return []
        self._set_batches(self._progress.position.batches + 1)
        self._place.notes["order"] = self._pass.order
        return taken

    def close(self) -> None:
        """Let the loader's workers go."""
        self._pass = None if self._spanning is None else self._pass

    def end_epoch(self) -> int:
        """Return how many batches count as taken at the next epoch's start, which is mostly 0."""
        if self._spanning is None:
            self._forget_pass()
        return 0 if self._spanning is None else self._progress.position.batches

    def _pass_over(self, source: Iterable[Any]) -> Pass:
        if self._keeps_own_place(source):
            return PlainPass(source, is_isolated=False)
        return pass_over(source)

    def _keeps_own_place(self, source: Iterable[Any]) -> bool:
        """Return whether it is a stream that `State` was given, or may be a Ray Dataset."""
        may_be_rays = not (isinstance(source, Sequence) or scopes.is_loader(source))
        is_given = any(source is part.target for part in self._parts)
        return is_given or (may_be_rays and current().has_datasets)

    def _batches_done(self, pending: Resume | None) -> int:
        """Return how many batches of this pass were done before the resume."""
        if not (pending and pending.position.is_in_loop):
            return 0
        position = pending.position
        return (
            position.batches if position.kind == "batches" else pending.step - position.loop_start
        )

    def _skip(self, data: Pass, done: int, source: Iterable[Any]) -> int:
        """Skip the batches that are done, and return their number at the present batch size."""
        if self._keeps_own_place(source):
            self._begin(data, 0)
            return done
        notes, now = self._place.notes, data.samples_per_batch
        was = notes.get("samples_per_batch") or now
        done = done * was // now if now else done
        self._place.rewind_to("pass")
        if done:
            self._begin(data, done)
        if was != now:
            not_exact(
                f"a batch has {now} samples over all ranks, and had {was}. The epoch goes on at "
                f"sample {done * now}."
            )
        elif "pass" not in self._place.marks or notes.get("order", data.order) != data.order:
            not_exact(
                "the loader may not have the order that this epoch began with, so samples may be "
                "repeated or left out. Make its order depend on the epoch and on generators alone."
            )
        return done

    def _begin(self, data: Pass, skipped: int) -> None:
        with self._progress.iterators.reading_for_state():
            data.skip(skipped)

    def _set_batches(self, batches: int) -> None:
        self._progress.position = replace(self._progress.position, batches=batches)

    def _forget_pass(self) -> None:
        self._place.marks.pop("pass", None)
        for name in NOTES:
            self._place.notes.pop(name, None)


def pass_over(source: Iterable[Any]) -> Pass:
    """Choose how to read a source: by its indices if it is a map-style `DataLoader`."""
    if sys.modules.get("torch.utils.data"):
        from relight.training.data import loader_passes

        if loader_passes.has_indices(source):
            return loader_passes.IndexedPass(source)
        source = loader_passes.with_fresh_workers(source)
    return PlainPass(source, is_isolated=not isinstance(source, Sequence))
