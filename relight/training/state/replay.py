"""Keeps the code around a program's loops from acting twice on restored objects.

A resumed program starts from its top. The loops of finished epochs are empty, but the code between
them, such as `scheduler.step()`, runs again. So the objects are loaded once more where the program
reaches the place of the checkpoint.
"""

from collections.abc import Callable, Iterable, Sequence

from relight.training import generators
from relight.training.session import warn
from relight.training.state.parts.part import Part
from relight.training.state.position import Position


class Replay:
    """Follows a resumed program until it reaches the place of its checkpoint."""

    def __init__(
        self, step: int, position: Position, parts: Sequence[Part], load: Callable[[Part], None]
    ) -> None:
        self.is_over = False
        self._step, self._position, self._parts, self._load = step, position, parts, load
        self._generators = generators.capture()
        self._fingerprints = {each: each.fingerprint() for each in parts}
        self._has_skipped = self._has_reached_its_loop = False
        self._saves_to_come = position.saves_after_loop

    def skips(self, total: int) -> bool:
        """Whether the loop up to `total` had ended before the checkpoint's loop began."""
        return not self._has_reached_its_loop and 0 < total <= self._position.loop_start

    def skip_loop(self) -> None:
        """Undo each epoch's changes as they come, or a scheduler could run past its end."""
        self._has_skipped = True
        changed = self._changed(each for each in self._parts if not each.is_large)
        # Starting an iterator uses up a loader's restored place, which the next epoch needs.
        self._reload([*changed, *(each for each in self._parts if each.is_iterable)])

    def enter_loop(self, total: int) -> None:
        if self._has_reached_its_loop:
            self._pass_last_save()
            return
        if total < self._step:  # the total was lowered, or the checkpoint has no position
            return
        self._has_reached_its_loop = True
        if self._has_skipped or (self._position.loop_start and total == self._position.loop_end):
            # The program may already hold an iterator, from which loading would detach a loader.
            self._reload(each for each in self._parts if not each.is_iterable)
        elif changed := [each.name for each in self._changed(self._parts)]:
            warn(
                f"{', '.join(changed)} changed between the restore of step {self._step} and the "
                "loop, and that is kept. If it is set-up that the checkpoint includes, the resume "
                "is not exact: do it before State is made, or only `if state.step == 0`."
            )
        for each in self._parts:
            each.resume()
        # The set-up since the restore has drawn numbers that an unbroken run drew long ago.
        generators.restore(self._generators)
        self.is_over = total != self._step or not self._saves_to_come

    def repeats_save(self) -> bool:
        """Note a `save` after a loop. True if it must be left out, as the run has taken it."""
        if not self._has_reached_its_loop:
            return self._has_skipped
        self._saves_to_come -= 1
        if not self._saves_to_come:
            self._pass_last_save()
        return bool(self._position.changed_after_loop)

    def _pass_last_save(self) -> None:
        if names := self._position.changed_after_loop:
            # Run on objects that it had changed already, the code may have changed others too.
            changed = self._changed(self._parts)
            self._reload(each for each in self._parts if each.name in names or each in changed)
        generators.restore(self._generators)
        self.is_over = True

    def _changed(self, parts: Iterable[Part]) -> list[Part]:
        return [each for each in parts if each.fingerprint() != self._fingerprints[each]]

    def _reload(self, parts: Iterable[Part]) -> None:
        for each in parts:
            self._load(each)
