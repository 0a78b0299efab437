"""What all states of an attempt do by default, and what those after the launch share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from relight import bounds
from relight.errors import ControllerError, Error
from relight.run.attempt import Outcome
from relight.runtime.controller import diagnosis
from relight.runtime.controller import events as e
from relight.runtime.controller.attempt_context import AttemptContext
from relight.runtime.controller.checkpointing.pending import Save
from relight.runtime.controller.diagnosis import Stop
from relight.runtime.controller.rank_states import Phase
from relight.runtime.protocol import messages as m


@dataclass(eq=False)
class State:
    """By default a state ignores events, and only keeps the pending saves moving."""

    attempt: AttemptContext
    is_under_way: ClassVar[bool] = False
    """Whether the attempt has been launched and has not ended."""

    def on_event(self, event: e.Event) -> State:
        return self

    def on_news(self, rank: int, news: m.News) -> State:
        return self

    def on_tick(self) -> State:
        for save in self.attempt.advance_saves():
            self._on_dropped(save)
        return self

    def outcome(self) -> tuple[Outcome, str]:
        """How the attempt ends and why, judged by all that is known so far."""
        attempt = self.attempt
        cause, stop = next(iter(attempt.all_errors()), None), attempt.stop
        why = str(cause or (stop.reason if stop else "every rank returned"))
        return diagnosis.outcome(cause, stop, attempt.is_finished, attempt.notices), why

    def _on_dropped(self, save: Save) -> None:
        self.attempt.do(e.Warn(f"The save of step {save.step} was given up before it was stored."))


class UnderWay(State):
    """What all states between the launch and the end do with events and with the ranks' news."""

    is_under_way = True

    def fail(self, error: Error) -> UnderWay:
        self.attempt.add_error(error)
        return self

    def on_event(self, event: e.Event) -> State:
        attempt = self.attempt
        match event:
            case e.CancelRequested(reason, at) if event != attempt.cancel:
                attempt.cancel, stop = event, Stop("cancelled", f"cancelled by {reason}")
                return self._stop_by(at + bounds.CANCEL_STEP_S, stop)
            case e.NodeWarned(node) if node in attempt.ranks.nodes and node not in attempt.notices:
                attempt.notices[node] = event
                return self._on_notice(event)
            case e.ClusterDown(reason) if not attempt.cluster_down:
                attempt.cluster_down = reason
                return self._stop_by(attempt.now + bounds.HEADLESS_SAVE_S, Stop("failed", reason))
            case e.Launched(run):
                attempt.committed_step = run.saved_step
                attempt.pending.begin_attempt(run.checkpoints)
                attempt.timer.begin_attempt(run, attempt.now)
            case e.NewWorkerFailed(error):
                attempt.do(e.Warn(f"A new worker cannot start {error.message}"))
            case e.CallbackFailed(error) if attempt.errors or attempt.cancel:
                attempt.do(e.Warn(str(error), to_callbacks=False))
            case e.CallbackFailed(error):
                return self.fail(error)
        return self

    def on_news(self, rank: int, news: m.News) -> State:
        attempt, ranks = self.attempt, self.attempt.ranks
        if ranks.each[rank].is_lost:
            return self
        match news:
            case m.Status(attempt=attempt.number):
                is_first_boundary = news.uses_barrier and not ranks.uses_barrier
                ranks.update(rank, news)
                if is_first_boundary:
                    attempt.timer.begin_training(attempt.now)
                    attempt.update_intervals()
                attempt.assembler.total_steps = news.total_steps
            case m.Output(points=points):
                ranks.note_metrics(rank, points)
            case m.Held(passed):
                attempt.barrier.held(rank, passed)
            case m.Gathering():
                if values := attempt.gather.join(rank, news, attempt.now):
                    attempt.send(m.Gathered(values))
            case m.FilesOffered() | m.UrlOffered() | m.PartVoided():
                return self._on_offer(rank, news)
            case m.Snapshotted(cost_s):
                attempt.timer.snapshotted(cost_s, len(ranks.each), attempt.now)
            case m.SavingToStop():
                ranks.advance(rank, Phase.SAVING_TO_STOP)
            case m.Parked():
                ranks.advance(rank, Phase.PARKED)
            case m.Returned():
                ranks.advance(rank, Phase.RETURNED)
            case m.Failed(error):
                ranks.advance(rank, Phase.FAILED)
                return self.fail(replace(error, rank=rank, node=ranks.each[rank].node))
            case m.Lost(reason):
                return self._on_worker_lost(rank, reason)
            case _:
                return self._on_answer(rank, news)
        return self

    def _on_answer(self, rank: int, news: m.News) -> State:
        """Handle a worker's answer to a request that only one of the states makes."""
        return self

    def _on_notice(self, notice: e.NodeWarned) -> State:
        return self

    def _stop_by(self, deadline: float, stop: Stop) -> State:
        """Have the trainers save and stop, if they are still training."""
        return self

    def _on_offer(self, rank: int, offer: m.Offer) -> State:
        try:
            save = self.attempt.assembler.offer(rank, offer)
        except ControllerError as mistake:
            return self._fail_for(mistake)
        return self._on_last_part(save) if save else self

    def _on_last_part(self, save: Save) -> State:
        self.attempt.timer.saved(self.attempt.now, save.stall_s)
        return self

    def _on_dropped(self, save: Save) -> None:
        attempt = self.attempt
        if save.attempt < attempt.number:
            super()._on_dropped(save)
            attempt.dropped_earlier_step = max(attempt.dropped_earlier_step, save.step)
        elif not save.has_void_part:
            attempt.has_dropped_own_save = True

    def _on_worker_lost(self, rank: int, reason: str) -> State:
        """The loss is an error unless the trainer had ended and none of its saves is dropped."""
        lost = self.attempt.ranks.each[rank]
        had_ended = lost.phase == Phase.RETURNED or self._has_killed_trainer(rank)
        if self.attempt.forget_worker(rank) or not had_ended:
            message = f"its worker on {lost.host} (node {lost.node[:8]}) {reason}"
            return self.fail(Error("WorkerLost", message, "lost", rank, lost.node))
        return self

    def _has_killed_trainer(self, rank: int) -> bool:
        return False

    def _check_saves(self) -> UnderWay:
        """Fail the attempt if a rank will clearly never take its part in a save."""
        attempt = self.attempt
        statuses, returned = attempt.ranks.statuses(), attempt.ranks.returned()
        try:
            attempt.gather.check(statuses, returned)
            attempt.assembler.check_shards(statuses, returned)
        except ControllerError as mistake:
            return self._fail_for(mistake)
        return self

    def _fail_for(self, mistake: ControllerError) -> UnderWay:
        return self.fail(Error("ControllerError", str(mistake), "controller"))
