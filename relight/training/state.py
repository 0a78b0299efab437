"""`State`: everything that a run needs in order to go on as if it had never stopped."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

from relight.schema.errors import CheckpointMismatch, RelightError, clip
from relight.training import formats, generators
from relight.training.calls import checked
from relight.training.divergence import start_check
from relight.training.parts import Part, Stateful, part, read
from relight.training.replay import Position, Replay
from relight.training.session import Checkpoint, Writer, current
from relight.training.stored import Readable, opened

MANIFEST = "state.json"
FORMAT = 1


class State:
    """Saves and restores the given objects, the step, and each rank's random generators.

    Every rank makes one, and it restores the newest checkpoint at once.
    """

    def __init__(self, **objects: Stateful) -> None:
        self.step = 0
        """The number of steps that are done."""
        self.ended = False
        """Whether a `save(last=True)` has ended training."""
        self._session = current()
        self._parts = [part(name, target) for name, target in objects.items()]
        self._last_saved = 0
        self._requested: tuple[dict[str, Any], bool] | None = None
        self._has_started = False
        self._position = Position()
        self._at_loop_end: dict[Part, int | None] = {}
        self._replay: Replay | None = None
        self._loop: Literal["running", "broken", "finished"] = "running"
        if checkpoint := self._session.restore():
            self._restore(checkpoint)

    def steps(self, total: int) -> Iterator[int]:
        """Yield each step up to `total` that is still to do. Saves when due, and at the last."""
        _, total = checked({}, total)
        self._session.expect(total)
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
            try:
                yield self.step + 1
            except GeneratorExit:
                self._leave_loop()
                raise
            if self.step + 1 == total:
                self.save()
            self.advance()
        self._loop = "finished"
        if self.step:  # an object that was never fitted may have no state to give
            self._at_loop_end = {each: each.fingerprint() for each in self._parts}

    def advance(self) -> None:
        """End a step in a loop of one's own, and save if that is due. Every rank calls this."""
        self.step += 1
        self._replay = None
        if self._session.should_save(self.step) or self._requested:
            for each in self._parts:
                each.note_modes()
            self._save()

    def save(self, metrics: Mapping[str, Any] | None = None, *, last: bool = False) -> None:
        """Save at the end of this step, or at once after `steps`. Every rank calls this.

        `last=True` ends the loop, also for any later resume.
        """
        earlier_metrics, earlier_last = self._requested or ({}, False)
        metrics, _ = checked({} if metrics is None else metrics, self.step)
        self._requested = (earlier_metrics | metrics, earlier_last or last)
        if self._loop == "broken":
            self._loop = "finished"
            self.advance()
        elif self._loop == "finished":
            self._save_after_loop()

    @staticmethod
    def read(
        checkpoint: Readable, name: str, *, storage_options: Mapping[str, Any] | None = None
    ) -> Any:
        """One object's state dict from any checkpoint that a `State` saved.

        That may be a baseline, one of a run's `checkpoints`, a promoted model or a fetched folder.
        """
        with opened(checkpoint, storage_options) as found:
            return _read(found, name)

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

    def _leave_loop(self) -> None:
        # An exception leaves the loop the same way as `break`, so the step may be half done.
        self._loop = "broken"
        if self._requested:
            logging.getLogger("relight").warning(
                "relight: step %d was not saved, since the loop was left before the step's end. "
                "To stop early, call state.save(last=True) with no break.",
                self.step + 1,
            )

    def _save(self) -> None:
        metrics, last = self._requested or ({}, False)
        self._requested = None
        self.ended |= last
        weights = (weight for each in self._parts for weight in each.weights())
        refuse_if_diverged = start_check(weights, self.step, self._last_saved)

        rank = self._session.context.rank
        files: dict[str, Writer] = {}
        entries = {}
        for each in self._parts:
            entries[each.name], own_files = each.snapshot()
            files |= own_files
        if rank == 0:
            manifest = {"format": FORMAT, "ended": self.ended, "objects": entries}
            files[MANIFEST] = formats.json_writer(manifest | {"position": asdict(self._position)})
        write_generators = formats.json_writer(generators.capture())

        def finish(stream: Any) -> None:
            refuse_if_diverged()  # in the last file's writer, so that an error voids the save
            write_generators(stream)

        files[_generators_file(rank)] = finish
        self._session.save(files, self.step, metrics, sharded=True)
        self._last_saved = self.step

    def _restore(self, checkpoint: Checkpoint) -> None:
        manifest = _manifest(checkpoint)
        saved, given = sorted(manifest["objects"]), sorted(each.name for each in self._parts)
        if saved != given:
            raise _mismatch(checkpoint, f"it holds {saved}, and State was given {given}")
        load = partial(_load, checkpoint, manifest["objects"])
        for each in self._parts:
            load(each)
        self.step = self._last_saved = checkpoint.step
        self.ended = manifest["ended"]
        self._position = Position(**manifest.get("position", {}))
        if not self._position.loop_end:  # a loop of one's own, whose start cannot be seen
            for each in self._parts:
                each.restore_modes()
        self._restore_generators(checkpoint)
        self._replay = Replay(self.step, self._position, self._parts, load)

    def _restore_generators(self, checkpoint: Checkpoint) -> None:
        rank = self._session.context.rank
        if _generators_file(rank) in checkpoint.files:
            generators.restore(_read_json(checkpoint, _generators_file(rank)))
        else:
            # A new rank. Its start-up seed would replay the run's first draws, and a copy of
            # another rank's state would repeat that rank's.
            generators.seed(f"{_read_json(checkpoint, _generators_file(0))}/{self.step}/{rank}")


def _read(checkpoint: Checkpoint, name: str) -> Any:
    objects = _manifest(checkpoint)["objects"]
    if name not in objects:
        raise _mismatch(checkpoint, f"it holds {sorted(objects)}, and no {name!r}")
    return read(name, checkpoint, objects[name])


def _load(checkpoint: Checkpoint, entries: Mapping[str, Any], target: Part) -> None:
    try:
        target.restore(checkpoint, entries[target.name])
    except (RelightError, OSError, MemoryError):
        raise
    except Exception as problem:
        if type(problem).__name__ == "OutOfMemoryError":
            raise
        detail = f"{target.name}: {type(problem).__name__}: {problem}"
        raise _mismatch(checkpoint, detail) from problem


def _manifest(checkpoint: Checkpoint) -> Any:
    if MANIFEST not in checkpoint.files:
        raise _mismatch(checkpoint, f"it has no {MANIFEST}, so no State saved it")
    manifest = _read_json(checkpoint, MANIFEST)
    if manifest.get("format") != FORMAT:
        raise _mismatch(checkpoint, f"its {MANIFEST} is not in format {FORMAT}")
    return manifest


def _generators_file(rank: int) -> str:
    return f"ranks/{rank}/generators.json"


def _read_json(checkpoint: Checkpoint, name: str) -> Any:
    return json.loads((checkpoint.fetch([name]) / name).read_bytes())


def _mismatch(checkpoint: Checkpoint, detail: str) -> CheckpointMismatch:
    where = f"at step {checkpoint.step}" if checkpoint.step else f"in {checkpoint.url}"
    return CheckpointMismatch(
        f"The checkpoint {where} does not fit: {clip(detail.strip(' .'), 2_000)}"
        ". Put the code or settings back as they were, or start a new run."
    )
