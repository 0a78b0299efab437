"""The states before the trainers start: the attempt gets its cluster, workers and datasets."""

from __future__ import annotations

import math
from dataclasses import dataclass

from relight import bounds
from relight.errors import ClusterLost, Error, StartFailed
from relight.runtime.controller import events as e
from relight.runtime.controller.cancel import Cancelled
from relight.runtime.controller.rank_states import RankStates
from relight.runtime.controller.states.base import State
from relight.runtime.controller.states.training import Running
from relight.runtime.protocol import messages as m

MAX_CLUSTER_LOSSES = 3
"""How often the cluster may be lost while one attempt starts. The failure policy never sees it."""


@dataclass(eq=False)
class Starting(State):
    """The attempt gets what its trainers need. It is not in the run's log yet."""

    deadline: float = math.inf

    def on_event(self, event: e.Event) -> State:
        match event:
            case e.CancelRequested(reason):
                raise Cancelled(reason)
            case e.ClusterDown(reason):
                self.attempt.cluster_losses = losses = self.attempt.cluster_losses + 1
                if losses > MAX_CLUSTER_LOSSES:
                    raise ClusterLost(f"{reason}, {losses} times as workers started.")
                self.attempt.do(e.Warn(f"The cluster is lost: {reason}."))
                return Connecting(self.attempt)
            case e.NewWorkerFailed(Error(kind="bug", message=message)):
                raise StartFailed(f"A worker cannot start {message}")
        return self

    @property
    def _timeout_s(self) -> float:
        return self.attempt.job.failure.start_timeout_s


class Connecting(Starting):
    def on_event(self, event: e.Event) -> State:
        match event:
            case e.CancelRequested():
                return super().on_event(event)
            case e.Connected():
                self.attempt.do(e.Place(self.attempt.pending.uploaders))
                return Placing(self.attempt, self.attempt.now + self._timeout_s)
        return self

    def on_tick(self) -> State:
        self.attempt.do(e.Connect())
        return super().on_tick()


class Placing(Starting):
    """Waits until every rank has a worker that is ready."""

    def on_event(self, event: e.Event) -> State:
        attempt, timeout_s = self.attempt, self._timeout_s
        match event:
            case e.Unplaced(what, lacks_room):
                if attempt.now > self.deadline:
                    raise StartFailed(
                        f"Gave up after {timeout_s:g} s of waiting for {what}. "
                        "Add nodes, ask for less, or raise failure.start_timeout_s."
                    )
                attempt.do(e.WaitFor(f"{what} (for up to {timeout_s:g} s)" if lacks_room else what))
            case e.Placed(workers, nodes, hosts):
                attempt.assign_ranks(RankStates(workers, nodes, hosts))
                attempt.listen_serial += 1
                attempt.send(m.Listen(attempt.listen_serial), rank=0)
                return OpeningRendezvous(attempt, self.deadline)
        return super().on_event(event)

    def on_tick(self) -> State:
        self.attempt.do(e.Place(self.attempt.pending.uploaders))
        return super().on_tick()


class OpeningRendezvous(Starting):
    """Waits for rank 0's worker to open the store at which the trainers will meet."""

    def on_news(self, rank: int, news: m.News) -> State:
        match news:
            case m.Listening(serial=self.attempt.listen_serial):
                self.attempt.do(e.SplitDatasets())
                deadline = self.attempt.now + self._timeout_s
                return SplittingDatasets(self.attempt, deadline, rendezvous=news)
            case m.Lost():
                return Placing(self.attempt, self.deadline)
        return self


@dataclass(eq=False, kw_only=True)
class SplittingDatasets(Starting):
    """Waits for the job's dataset functions to return, and then launches the trainers."""

    rendezvous: m.Listening

    def on_event(self, event: e.Event) -> State:
        match event:
            case e.DatasetsSplit(error):
                return self._launch(None).fail(error) if error else self._launch(self.rendezvous)
        return super().on_event(event)

    def on_news(self, rank: int, news: m.News) -> State:
        match news:
            case m.Lost():
                # This fails the attempt, or a dataset that kills its node would do so for ever.
                self.attempt.pending.lose(self.attempt.ranks.each[rank].worker)
                return self._launch(None).on_news(rank, news)
        return self

    def on_tick(self) -> State:
        if self.attempt.now > self.deadline:
            raise StartFailed(
                f"The job's dataset functions did not return within {self._timeout_s:g} s. "
                "Keep them lazy, or raise failure.start_timeout_s."
            )
        self.attempt.do(e.WaitFor("the job's dataset functions to return"))
        return super().on_tick()

    def _launch(self, rendezvous: m.Listening | None) -> Running:
        attempt = self.attempt
        attempt.restoring = attempt.pending.newest
        attempt.check_ranks_at = attempt.now + bounds.TICK_S
        attempt.pending.forget_holders(but=attempt.ranks.rank_of)
        settings = attempt.job.checkpoint
        wanted = settings.peer_copies if settings.rescue and not attempt.job.datasets else 0
        attempt.copies.begin_attempt(attempt.number, list(attempt.ranks.rank_of), wanted)
        attempt.take_commands_for_copies()
        attempt.do(e.WaitFor(None), e.Launch(rendezvous))
        return Running(attempt)
