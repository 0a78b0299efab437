"""`State`: everything that a run needs in order to go on as if it had never stopped."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from relight.schema.errors import CheckpointMismatch, RelightError, clip
from relight.training import formats, generators
from relight.training.calls import checked
from relight.training.divergence import start_check
from relight.training.parts import Stateful, part, read
from relight.training.session import Checkpoint, Writer, current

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
        self._restored_generators: generators.Generators | None = None
        self._loop: Literal["running", "broken", "finished"] = "running"
        if checkpoint := self._session.restore():
            self._restore(checkpoint)

    def steps(self, total: int) -> Iterator[int]:
        """Yield each step up to `total` that is still to do. Saves when due, and at the last."""
        _, total = checked({}, total)
        self._session.expect(total)
        if self._restored_generators and self.step <= total:
            # The set-up since the restore has drawn numbers that an unbroken run drew long ago.
            generators.restore(self._restored_generators)
            self._restored_generators = None
        self._loop = "running"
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

    def advance(self) -> None:
        """End a step in a loop of one's own, and save if that is due. Every rank calls this."""
        self.step += 1
        self._restored_generators = None
        if self._session.should_save(self.step) or self._requested:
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
            self._save()

    @staticmethod
    def read(checkpoint: Checkpoint, name: str) -> Any:
        """One object's state dict from any checkpoint that a `State` saved, such as a baseline."""
        objects = _manifest(checkpoint)["objects"]
        if name not in objects:
            raise _mismatch(checkpoint, f"it holds {sorted(objects)}, and no {name!r}")
        return read(name, checkpoint, objects[name])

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
            files[MANIFEST] = formats.json_writer(manifest)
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
        for each in self._parts:
            try:
                each.restore(checkpoint, manifest["objects"][each.name])
            except (RelightError, OSError, MemoryError):
                raise
            except Exception as problem:
                if type(problem).__name__ == "OutOfMemoryError":
                    raise
                detail = f"{each.name}: {type(problem).__name__}: {problem}"
                raise _mismatch(checkpoint, detail) from problem
        self.step = self._last_saved = checkpoint.step
        self.ended = manifest["ended"]
        self._restore_generators(checkpoint)

    def _restore_generators(self, checkpoint: Checkpoint) -> None:
        rank = self._session.context.rank
        if _generators_file(rank) in checkpoint.files:
            generators.restore(_read_json(checkpoint, _generators_file(rank)))
        else:
            # A new rank. Its start-up seed would replay the run's first draws, and a copy of
            # another rank's state would repeat that rank's.
            generators.seed(f"{_read_json(checkpoint, _generators_file(0))}/{self.step}/{rank}")
        self._restored_generators = generators.capture()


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
    return CheckpointMismatch(
        f"The checkpoint at step {checkpoint.step} does not fit: {clip(detail.strip(' .'), 2_000)}"
        ". Put the code or settings back as they were, or start a new run."
    )
