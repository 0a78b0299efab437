"""The trainer's side of `relight check`, which tests whether a job resumes exactly.

The check passes a `Plan` in an environment variable. `main` then uses a `CheckedSession`, which
saves at the planned steps and kills the trainer after some of them.
"""

import json
import os
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from relight.runtime.protocol.channel import Channel
from relight.runtime.protocol.trainer_messages import Start
from relight.runtime.trainer import exiting
from relight.runtime.trainer.session import TrainerSession
from relight.training.session import Writer

VARIABLE = "RELIGHT_CHECK"
"""The environment variable that holds the `Plan`, as JSON."""
EPOCH_END = "relight check: epoch end"
"""The metric by which the first run tells the check where its first epoch ended."""
QUICK_S = 15


class Plan(NamedTuple):
    """The steps at which one run of the check saves, is killed and ends."""

    last_step: int
    """The run ends at its first checkpoint at or after this step, once it has an earlier one
    too."""
    saves: Sequence[int]
    kills: Sequence[int] = ()
    """The steps after whose checkpoints the trainer is killed, so that the run resumes from
    them."""
    faults: Sequence[int] = ()
    """For each attempt, the step in which rank 0 raises before its update, to cause a rescue."""
    limit: int = 0
    """The first run may go past `last_step` up to this step, while it has taken under QUICK_S."""

    def as_env(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self)}


def saves_around(epoch_end: int) -> set[int]:
    """Return the steps at which to save around the end of the first epoch.

    A trainer may learn of that end too late to save there, so the second epoch's end is included.
    """
    return {epoch_end, epoch_end + 1, epoch_end + 2, 2 * epoch_end} if epoch_end else set()


class PlannedFault(BaseException):
    """A failure that the check causes. The user's `except Exception` does not catch it."""


class CheckedSession(TrainerSession):
    """A session that follows the check's `Plan`.

    After a save in `kills`, rank 0 dies at its first call in a later step, so that the kill costs
    some work. A kill also follows the run's last save, since the user's loop cannot be ended from
    outside. In the next attempt `is_over` is true, and the user's code is not run.
    """

    def __init__(self, worker: Channel, for_rescue: Channel, start: Start) -> None:
        super().__init__(worker, for_rescue, start)
        launch = start.launch
        self._plan = Plan(*json.loads(os.environ[VARIABLE]))
        self._first_saved = self._restored = launch.restore.step if launch.restore else None
        self._began_at = time.monotonic()
        self._total_steps = self._epoch_end = 0
        self._dies_after: int | None = None
        self._is_ending = self._ends_together = False
        self.is_over = (self._restored or 0) >= self._plan.last_step

    def expect(self, total_steps: int) -> None:
        super().expect(total_steps)
        # The user's code runs one loop for each epoch.
        if self._total_steps == self._boundary < total_steps:
            self.end_epoch(self._total_steps)
        self._total_steps = total_steps

    def end_epoch(self, step: int) -> None:
        if self._plan.limit and step and not self._epoch_end:
            self._epoch_end = step
            super().report({EPOCH_END: True}, step)

    def report(self, metrics: dict[str, Any], step: int) -> None:
        if not self._ends_together:
            self._die_if_due(step)
        super().report(metrics, step)

    def before_update(self) -> None:
        is_due = self.step + 1 in self._plan.faults[self.context.attempt - 1 :][:1]
        if is_due and self.context.rank == 0:
            raise PlannedFault("`relight check` ends this step on purpose")

    def should_save(self, step: int) -> bool:
        self._die_if_due(step)
        # The save must not overlap with training, since it has to be complete before the kill.
        is_due, self.may_overlap = super().should_save(step), False
        if step == self.steps_per_epoch:
            self.end_epoch(step)
        return is_due or step in (*self._plan.saves, *saves_around(self._epoch_end))

    def save(
        self, files: Mapping[str, Writer], step: int, metrics: dict[str, Any], sharded: bool
    ) -> None:
        self._die_if_due(step)
        super().save(files, step, metrics, sharded)
        if self._first_saved is None:
            self._first_saved, self._began_at = step, time.monotonic()
        is_killed = step in self._plan.kills and step > (self._restored or -1)
        may_end = step >= self._plan.last_step and step > self._first_saved
        is_last = may_end and not self._should_train_on(step)
        if sharded and (is_killed or may_end):
            # After this gather every rank's part is with its worker, so a kill cannot lose the
            # save.
            is_last = self.gather(is_last)[0]
        if is_killed or is_last:
            self._dies_after, self._is_ending = step, is_last
            self._ends_together = is_last and sharded

    def _should_train_on(self, step: int) -> bool:
        """Return whether the first run should train past `last_step`.

        It does while it is quick, and also if the end of its first epoch or of its training is
        near.
        """
        ends = (self._total_steps, self.steps_per_epoch + 2)
        is_near = any(step < end <= 2 * self._plan.last_step for end in ends)
        is_quick = time.monotonic() - self._began_at < QUICK_S
        return step < self._plan.limit and (is_quick or is_near or step < self._epoch_end + 2)

    def _die_if_due(self, step: int) -> None:
        if self._dies_after is None or step <= self._dies_after:
            return
        # The runs' files are compared after the last kill, so every run must have written the same
        # data by then.
        if self._is_ending:
            exiting.flush_files()
        if self._ends_together:
            self.gather(None)
        if self.context.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        if self._ends_together:
            threading.Event().wait()
