"""Hands each event to the attempt's present state, and to the saves that outlast the attempt."""

from __future__ import annotations

from relight import bounds
from relight.job.model import Job
from relight.run.attempt import Outcome
from relight.run.model import Run
from relight.runtime.controller import events as e
from relight.runtime.controller.attempt_context import AttemptContext
from relight.runtime.controller.checkpointing.pending import PendingSaves
from relight.runtime.controller.checkpointing.save_timer import SaveTimer
from relight.runtime.controller.states.base import State
from relight.runtime.controller.states.draining import Storing
from relight.runtime.controller.states.starting import Connecting


class AttemptMachine:
    """Hands each event to the present state, and collects the commands that result."""

    def __init__(self, job: Job, run: Run, pending: PendingSaves, timer: SaveTimer) -> None:
        self._attempt = AttemptContext(job, run, pending, timer)
        self.number = self._attempt.number
        self.state: State = Connecting(self._attempt)

    @property
    def wake_at(self) -> float:
        """When the next `Tick` is due, if nothing happens before."""
        return self._attempt.wake_at

    @property
    def outcome(self) -> tuple[Outcome, str]:
        return self.state.outcome()

    def handle(self, event: e.Event, now: float) -> list[e.Command]:
        """Raises `StartFailed`, `ClusterLost` or `Cancelled` if the attempt cannot start."""
        attempt = self._attempt
        attempt.now, attempt.commands = now, []
        match event:
            case e.Tick():
                attempt.wake_at = now + bounds.TICK_S
                while (following := self.state.on_tick()) is not self.state:
                    self.state = following
            case e.WorkerNews(worker, batch):
                for news in batch:
                    if (rank := attempt.ranks.rank_of.get(worker)) is not None:
                        self.state = self.state.on_news(rank, news)
                    attempt.pending.hear(worker, news)
            case e.RunEnding():
                self.state = Storing(attempt)
            case e.CommitWritten():
                attempt.end_commit()
                self.state = self.state.on_event(event)
            case e.Connected(is_anew=True) | e.Disconnected():
                attempt.pending.lose_all()
                self.state = self.state.on_event(event)
            case _:
                self.state = self.state.on_event(event)
        attempt.take_commands_for_copies()
        return attempt.commands
