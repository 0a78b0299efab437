"""Writes a run's commits in the background, so that slow storage never holds up the loop."""

from collections.abc import Callable, Collection
from concurrent.futures import Future, wait

from relight.job.sections import Checkpoints
from relight.run.attempt import Progress
from relight.run.model import Commit, Run
from relight.storage import checkpoints
from relight.storage.runlog.log import Log
from relight.storage.threads import spawn


class Committer:
    def __init__(self, log: Log, settings: Checkpoints, wake: Callable[[], None]) -> None:
        self._log, self._settings, self._wake = log, settings, wake
        self._writing: Future[Run] | None = None

    def write(
        self, commit: Commit, progress: Progress, pinned: int | None, lenders: Collection[str]
    ) -> None:
        """Begin a commit that retires neither `pinned` nor `lenders`. No other may be under way."""
        log, settings = self._log, self._settings
        self._writing = spawn(
            lambda: checkpoints.commit(
                log, commit, progress, settings, pinned=pinned, lenders=lenders
            )
        )
        self._writing.add_done_callback(lambda _: self._wake())

    def take_written(self) -> Run | None:
        """Return the run with its new commit once that is written, or raise storage's error."""
        if not (self._writing and self._writing.done()):
            return None
        written, self._writing = self._writing, None
        return written.result()

    def clean_up(self, retire_from: int | None, delete_all_but: Collection[str] | None) -> None:
        """Retire the attempt's checkpoints from a step on, and delete dropped saves' files."""
        if self._writing and (delete_all_but, retire_from) != (None, None):
            wait([self._writing])  # Otherwise that commit's files would be deleted.
        if retire_from is not None:
            of_this_attempt = (
                c for c in self._log.run.checkpoints if c.attempt == len(self._log.run.attempts)
            )
            checkpoints.retire(
                self._log, [c.index for c in of_this_attempt if c.step >= retire_from]
            )
        if delete_all_but is not None:
            checkpoints.delete_unneeded(self._log, delete_all_but)
