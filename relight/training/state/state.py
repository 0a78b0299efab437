"""`State`: everything that a run needs in order to go on as if it had never stopped."""

import operator
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from relight.schema.metrics import merged
from relight.training import generators
from relight.training.calls import checked
from relight.training.session import current, rank_file, warn
from relight.training.state.checks.exactness import Exactness
from relight.training.state.manifest import GENERATORS, Manifest
from relight.training.state.open_step import OpenStep, is_left_by_break
from relight.training.state.parts.factory import parts_of
from relight.training.state.parts.part import Part, read
from relight.training.state.position import Position
from relight.training.state.replay import Replay
from relight.training.state.snapshots.rescue import Rescue
from relight.training.state.snapshots.saver import Request, Saver
from relight.training.state.stored import Readable, opened

if TYPE_CHECKING:
    from relight.training.state.checks.replicas import Replicas


class State:
    """Saves and restores the given objects, the step, and each rank's random generators.

    Every rank makes one, and it restores the newest checkpoint at once.
    """

    def __init__(self, **objects: Any) -> None:
        self.step = 0
        """The number of steps that are done."""
        self.ended = False
        """Whether a `save(last=True)` has ended training."""
        self._session = current()
        self._session.end()  # an earlier State may have steps left to save
        self._parts = parts_of(objects)
        self._requested: Request | None = None
        self._has_started = False
        self._position = Position()
        self._at_loop_end: dict[Part, int | None] = {}
        self._replay: Replay | None = None
        self._loop: Literal["running", "broken", "finished"] = "running"
        self._failed_save: Exception | None = None
        checkpoint = self._session.restore()
        restored = Manifest(checkpoint, self._session.context.rank) if checkpoint else None
        if restored:
            self._restore(restored, sorted(objects))
        self._exactness = Exactness(self._parts, restored)
        self._session.on_return = self._end_program
        self._seed: int | None = None
        self._replicas = _replicas_of(objects, restored)
        self._saver = Saver(self._parts, self.step, self._replicas)
        self._rescue = Rescue(self._parts, restored) if self._session.rescues else None
        if self._rescue:
            self._saver.on_compared = self._rescue.note_comparison
            self._session.offer_rescue(self._rescue)
        has_changed = self._rescue.has_changed if self._rescue else lambda: None
        self._open_step = OpenStep(self._parts, has_changed)

    def steps(self, total: int, *, seed: int | None = None) -> Iterator[int]:
        """Yield each step up to `total` that is still to do. Saves when due, and at the last.

        If the loop is left early, its last step is saved when the program ends well.

        With a `seed`, each step begins with the global generators seeded from it, the step and
        the rank.
        """
        self._seed = None if seed is None else operator.index(seed)
        _, total = checked({}, total)
        total = self._session.sampling.last_step(total, warn)
        self._session.expect(total)
        if self._has_started:
            self._save_last_step()
        self._exactness.enter_loop(total)
        is_first, self._has_started = not self._has_started, True
        if is_first:
            for each in self._parts:
                each.end_set_up()
        if self._replay and self._replay.skips(total):
            self._replay.skip_loop()
            self._loop, self._session.has_nothing_left = "finished", True
            return
        self._enter_loop(total, is_first)
        while self.step < total and not self.ended:
            self._begin_step()
            try:
                yield self.step + 1
            except GeneratorExit:
                self._leave_loop()
                raise
            if self.step + 1 == total:
                self.save()
            self._end_step()
        self._loop = "finished"
        if self.step:  # an object that was never fitted may have no state to give
            self._at_loop_end = {each: each.fingerprint() for each in self._parts}

    def advance(self) -> None:
        """End a step in a loop of one's own, and save if that is due. Every rank calls this."""
        self._end_step()
        self._begin_step()

    def save(self, metrics: Mapping[str, Any] | None = None, *, last: bool = False) -> None:
        """Save at the end of this step, or at once after `steps`. Every rank calls this.

        `last=True` ends the loop, also for any later resume.
        """
        earlier = self._requested or Request({}, False)
        metrics, _ = checked({} if metrics is None else metrics, self.step)
        self._requested = Request(merged(earlier.metrics, metrics), earlier.last or last)
        self._session.drop_deferred_save()
        if self._loop == "broken" and not sys.exception():  # a step that raised is done again
            self._save_after_early_exit()
        elif self._loop == "finished":
            self._save_after_loop()

    @staticmethod
    def read(
        checkpoint: Readable,
        name: str,
        *,
        rank: int = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Any:
        """One object's state dict from any checkpoint that a `State` saved.

        That may be a baseline, one of a run's `checkpoints`, a promoted model or a fetched folder.
        """
        with opened(checkpoint, storage_options) as found:
            manifest = Manifest(found, rank)
            if name not in manifest.names:
                raise manifest.mismatch(f"it holds {manifest.names}, and no {name!r}")
            return read(name, found, manifest.entries[name])

    def _enter_loop(self, total: int, is_first: bool) -> None:
        has_steps = self.step < total and not self.ended
        self._session.has_nothing_left = bool(self._replay) and not has_steps
        if has_steps:
            # A resume, a higher total or a `break` begins no new epoch.
            goes_on = is_first or self.step < self._position.loop_end
            self._position = Position(self._position.loop_start if goes_on else self.step, total)
        if self._replay:
            self._replay.enter_loop(total)
            self._replay = None if self._replay.is_over else self._replay
        self._loop = "running"

    def _save_after_loop(self) -> None:
        replay = self._replay
        is_repeated = replay is not None and replay.repeats_save()
        if replay is None:
            changed = [p.name for p, was in self._at_loop_end.items() if p.fingerprint() != was]
            self._position = self._position.after_save(changed)
        elif replay.is_over:
            self._replay = None
        if is_repeated:
            self._requested = None
        else:
            self._save()

    def _begin_step(self) -> None:
        self._session.drop_deferred_save()
        self._open_step.begin()
        self._session.begin_step(self.step + 1)
        self._exactness.begin_step()
        if self._seed is not None:
            generators.seed(f"{self._seed}/{self.step + 1}/{self._session.context.rank}")

    def _end_step(self) -> None:
        self._saver.finish()
        self._open_step.end()
        self.step += 1
        self._replay = None
        if self._seed is not None:
            generators.seed(
                generators.after_step(self._seed, self.step, self._session.context.rank)
            )
        for each in self._parts:
            each.end_step()
        if self._rescue:
            request = self._requested or Request({}, False)
            self._rescue.mark(self.step, self._position, request, self._seed)
        if self._replicas:
            self._replicas.end_step()
        is_saved = self._session.should_save(self.step) or bool(self._requested)
        is_copied = is_saved or self._session.is_snapshot_due()
        self._exactness.end_step(is_copied)
        if self._rescue and self._exactness.has_omissions:
            self._rescue.note_omission()
        if is_copied:
            self._save(upload=is_saved)

    def _leave_loop(self) -> None:
        """Handle an early exit from the loop: a `break` may save, an exception's half step not."""
        self._loop, by_break = "broken", is_left_by_break()
        if self._rescue:
            self._rescue.leave_step()
        try:
            self._open_step.leave(by_break)
            if by_break and self._requested:
                self._save_broken_step()
            elif by_break:
                self._defer_save()
            elif self._requested and not self._requested.last:
                warn(f"step {self.step + 1} was not saved, since the loop was left before its end.")
        except Exception as problem:  # Python ignores what a dropped generator raises
            self._failed_save = problem

    def _defer_save(self) -> None:
        """Copy the objects before the code after the loop can change them.

        The copy is committed only when the program ends well. After a failure before that, the
        step must be done again, or the resumed program would miss its `break` and train on.
        """
        last_saved = self._saver.last_saved
        self._session.defer_save(lambda: self._save_unsaved_steps(is_after_loop=False))
        self._saver.last_saved = last_saved

    def _save_broken_step(self) -> None:
        self._loop = "finished"
        self._end_step()

    def _save_after_early_exit(self) -> None:
        if any(self._session.gather(self._open_step.is_done(guess=False))):
            self._save_broken_step()
        else:
            self._loop = "finished"
            self._open_step.end()
            self._save()

    def _save_last_step(self) -> None:
        """Make up for a `break` that was not seen, as the program still holds the iterator."""
        if self._failed_save:
            raise self._failed_save
        if self._requested and self._requested.last:
            self._save_broken_step()

    def _save_unsaved_steps(self, is_after_loop: bool) -> None:
        """Save the last step that is done, unless it is saved already. Every rank calls this."""
        self._saver.finish()
        requested, self._requested = self._requested, None
        request = requested or Request({}, False)
        is_done = self._open_step.is_done(guess=request.last)
        is_needed = is_done or bool(requested) or self._saver.last_saved != self.step
        # The ranks must agree: an overlapped copy, for one, may have been void on only one of them.
        done, needed = zip(*self._session.gather((is_done, is_needed)), strict=True)
        if any(needed):
            step = self.step + any(done)
            self._saver.save(step, self._position, request, self.ended, True, is_after_loop)

    def _end_program(self) -> None:
        if self._failed_save:
            raise self._failed_save
        if self._rescue:
            self._rescue.leave_step()
        # The first step of a loop of one's own has no beginning that `State` could see.
        is_first_done = not self._has_started and self._open_step.is_done(guess=False)
        has_open_step = self._open_step.has_begun or is_first_done or self._requested
        if has_open_step:
            # A later save of the same step would replace the one that the program made itself.
            step = self.step + self._open_step.is_done(guess=False)
            if any(self._session.gather(self._session.own_save_step >= max(step, 1))):
                self._session.drop_deferred_save()
            elif not self._session.finish_deferred_save():
                self._save_unsaved_steps(is_after_loop=True)
        self._saver.finish()
        self._exactness.end_program()

    def _save(self, *, upload: bool = True) -> None:
        request, self._requested = self._requested, None
        position = self._position
        self.ended = self._saver.save(
            self.step, position, request, self.ended, upload, position.saves_after_loop > 0
        )

    def _restore(self, manifest: Manifest, names: list[str]) -> None:
        if manifest.names != names:
            raise manifest.mismatch(f"it holds {manifest.names}, and State was given {names}")
        for each in self._parts:
            manifest.load(each)
        self.step = manifest.step
        self.ended, self._position = manifest.ended, manifest.position
        if not self._position.loop_end:  # a loop of one's own, whose start cannot be seen
            for each in self._parts:
                each.resume()
        self._restore_generators(manifest)
        self._replay = Replay(self.step, self._position, self._parts, manifest.load)

    def _restore_generators(self, manifest: Manifest) -> None:
        rank = self._session.context.rank
        if (file := rank_file(rank, GENERATORS)) in manifest.checkpoint.files:
            generators.restore(manifest.read_json(file))
        else:
            # A new rank. Its start-up seed would replay the run's first draws, and a copy of
            # another rank's state would repeat that rank's.
            generators.seed(f"{manifest.read_json(rank_file(0, GENERATORS))}/{self.step}/{rank}")


def _replicas_of(objects: Mapping[str, Any], restored: Manifest | None) -> "Replicas | None":
    if not sys.modules.get("torch"):
        return None
    from relight.training.state.checks.replicas import Replicas

    was_equal = restored.equal_on_all_ranks() if restored else {}
    return Replicas(
        objects, [name for name in was_equal if was_equal[name][0]] if was_equal else None
    )
