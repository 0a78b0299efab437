"""One attempt as a state machine: events go in, and commands come out.

    Starting ─▶ Running ─┬─▶ Stopping ─┬─────────────────────────┬─▶ Draining ─▶ Ended
                         ├─────────────┴─▶ Failing ─▶ Rescuing ──┤
                         └── every rank returned ────────────────┘

If the run ends while saves are pending, Starting or Ended is followed by Storing. Starting,
Rescuing and Draining each consist of several waits, and each wait is a subclass.

A state's handlers return the next state, which is usually the same one. Events change what is
known, and at the `Tick` that follows them the state acts on it. The machine does no I/O, reads no
clock and starts no thread: `loop.py` does that for it, and the simulation does so in tests.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from relight import bounds
from relight.errors import ClusterLost, ControllerError, Error, StartFailed
from relight.job.model import Job
from relight.run.attempt import Outcome
from relight.run.model import Run
from relight.run.records import AttemptEnded
from relight.runtime.controller import diagnosis, rescue_plan
from relight.runtime.controller import events as e
from relight.runtime.controller.attempt_context import AttemptContext
from relight.runtime.controller.cancel import Cancelled
from relight.runtime.controller.checkpointing.pending import PendingSaves, Save, SaveState
from relight.runtime.controller.checkpointing.save_timer import SaveTimer
from relight.runtime.controller.diagnosis import Stop
from relight.runtime.controller.rank_states import Phase, RankStates
from relight.runtime.protocol import messages as m
from relight.training.session import Recovery

MAX_CLUSTER_LOSSES = 3
"""How often the cluster may be lost while one attempt starts. The failure policy never sees it."""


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
                for worker in attempt.pending.uploaders:
                    attempt.pending.lose(worker)
                self.state = self.state.on_event(event)
            case _:
                self.state = self.state.on_event(event)
        return attempt.commands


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


# Before the trainers start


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
        attempt.do(e.WaitFor(None), e.Launch(rendezvous))
        return Running(attempt)


# From the launch to the end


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
                if news.uses_barrier and not ranks.uses_barrier:
                    attempt.timer.begin_training(attempt.now)
                    attempt.timer.update_intervals(attempt.now, news.recovery)
                ranks.update(rank, news)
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
                if rescue_plan.is_a_kill(error):
                    attempt.killed.add(rank)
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
        if lost.phase < Phase.FAILED:
            self.attempt.killed.add(rank)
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

    def _kill_trainers(self, grace_s: float = 0) -> Draining:
        attempt, ranks = self.attempt, self.attempt.ranks
        attempt.send(m.Stop(grace_s))
        attempt.do(e.WaitFor(None), e.ShowProgress(ranks.progress(), ranks.total_steps))
        return AwaitingTrainers(attempt, ranks.reachable())


class Training(UnderWay):
    """What Running and Stopping share: no error has occurred, and the ranks are watched."""

    def fail(self, error: Error) -> UnderWay:
        attempt = self.attempt
        attempt.add_error(error)
        nodes = [rank.node for rank in attempt.ranks.each]
        if cause := diagnosis.behind_timeout(error, attempt.ranks.statuses(), nodes):
            attempt.add_error(cause)
        return Failing(attempt, since=attempt.now)

    def on_event(self, event: e.Event) -> State:
        match event:
            case e.Stacks(stacks, is_stall):
                return self._fail_as_stalled(stacks) if is_stall else self._check_gather(stacks)
        return super().on_event(event)

    def on_tick(self) -> State:
        super().on_tick()
        attempt = self.attempt
        if attempt.restoring and attempt.restoring.state is not SaveState.UPLOADING:
            attempt.restoring = None
            attempt.send(m.UploadEnded())
        return self

    def _on_notice(self, notice: e.NodeWarned) -> State:
        notices, ranks = self.attempt.notices, enumerate(self.attempt.ranks.each)
        self.attempt.assembler.warned_ranks = [rank for rank, at in ranks if at.node in notices]
        names = ", ".join(sorted(node[:8] for node in notices))
        why = f"notice for node {names} ({notice.source})"
        return self._stop_by(notice.deadline, Stop("preempted", why))

    def _stop_by(self, deadline: float, stop: Stop) -> State:
        attempt = self.attempt
        attempt.stop = stop
        attempt.do(e.Say(f"{stop.reason[0].upper()}{stop.reason[1:]}: saving, then stopping."))
        if stop.outcome != "resized":
            attempt.assembler.is_hurried = True
            attempt.send(m.Hurry())
        return Stopping(attempt, deadline, saves_before=attempt.assembler.whole_saves)

    def _check_ranks(self) -> State:
        """These checks look at every rank, so they run a few times a second, not at every tick."""
        attempt, ranks = self.attempt, self.attempt.ranks
        attempt.check_ranks_at = attempt.now + bounds.TICK_S
        attempt.do(e.ShowProgress(ranks.progress(), ranks.total_steps))
        attempt.timer.update_intervals(attempt.now, ranks.recovery)
        following = self._check_saves()
        if attempt.gather.is_overdue(attempt.now):
            attempt.do(e.DumpStacks(is_stall=False))
        if diagnosis.watches_for_stalls(attempt.job, ranks.has_called):
            timeout_s, quiet_s = attempt.job.failure.stall_timeout_s, ranks.quiet_s()
            step_s, is_script = next((p.step_s for p in ranks.paces()), 0), attempt.is_plain_script
            what = diagnosis.silence(quiet_s, step_s, timeout_s, by_activity=is_script)
            attempt.do(e.WaitFor(what))
            if timeout_s and quiet_s > timeout_s:
                attempt.do(e.DumpStacks(is_stall=True))
        return following

    def _fail_as_stalled(self, stacks: Mapping[int, m.Stack]) -> State:
        attempt, ranks = self.attempt, self.attempt.ranks
        running = {rank: stacks[rank] for rank in sorted(stacks.keys() - ranks.returned())}
        late, nodes = diagnosis.late_ranks(ranks.statuses()), [rank.node for rank in ranks.each]
        timeout_s, is_script = attempt.job.failure.stall_timeout_s or 0, attempt.is_plain_script
        return self.fail(diagnosis.stall(running, late, timeout_s, nodes, by_activity=is_script))

    def _check_gather(self, stacks: Mapping[int, m.Stack]) -> State:
        """Ranks that skipped a save may wait in a collective for those that wait in the save."""
        missing = self.attempt.gather.missing
        if missing and all(diagnosis.is_in_collective(stacks[rank]) for rank in missing):
            return self._fail_for(self.attempt.gather.skipped_by(missing))
        return self


class Running(Training):
    """The trainers train. This state orders the timed saves, and looks for room to grow."""

    def on_event(self, event: e.Event) -> State:
        attempt = self.attempt
        match event:
            case e.Grown(size):
                why = f"growing from {len(attempt.ranks.each)} to {size} workers"
                return self._stop_by(math.inf, Stop("resized", why))
            case e.CommitWritten():
                attempt.timer.update_intervals(attempt.now, attempt.ranks.recovery)
        return super().on_event(event)

    def on_tick(self) -> State:
        super().on_tick()
        attempt = self.attempt
        if attempt.ranks.uses_barrier and not attempt.barrier.is_under_way:
            self._order_save_if_due()
        if attempt.now >= attempt.check_ranks_at:
            if (following := self._check_ranks()) is not self:
                return following
            if not attempt.ranks.returned():
                attempt.do(e.Grow(attempt.pending.uploaders))
        return self._kill_trainers() if attempt.ranks.have_reached(Phase.FAILED) else self

    def _order_save_if_due(self) -> None:
        attempt, timer = self.attempt, self.attempt.timer
        save_at = timer.save_due_at if attempt.pending.is_idle else math.inf
        if attempt.now >= save_at:
            timer.save_ordered(attempt.now, uses_state=attempt.ranks.recovery > Recovery.STORAGE)
            attempt.barrier.order(m.Action.SAVE)
        elif attempt.now >= timer.snapshot_due_at:
            timer.snapshot_ordered()
            attempt.barrier.order(m.Action.SNAPSHOT)
        else:
            attempt.wake_at = min(attempt.wake_at, save_at, timer.snapshot_due_at)

    def _on_last_part(self, save: Save) -> State:
        if save.has_void_part:
            self.attempt.barrier.order(m.Action.SAVE)
            return self
        return super()._on_last_part(save)

    def _stop_by(self, deadline: float, stop: Stop) -> State:
        stopping = super()._stop_by(deadline, stop)
        self.attempt.barrier.order(m.Action.SAVE_AND_STOP)
        return stopping


@dataclass(eq=False)
class Stopping(Training):
    """The trainers are to save at an agreed step. They are killed then, or at the deadline."""

    deadline: float
    saves_before: int
    """How many whole saves the attempt had when it was asked to stop."""

    def on_tick(self) -> State:
        super().on_tick()
        attempt = self.attempt
        if attempt.now >= attempt.check_ranks_at and (following := self._check_ranks()) is not self:
            return following
        has_stopped = attempt.ranks.have_stopped(attempt.assembler.has_stop_save)
        if has_stopped or self._is_best_moment() or attempt.now > self.deadline:
            return self._kill_trainers(bounds.SCRIPT_GRACE_S if attempt.is_plain_script else 0)
        return self

    def _is_best_moment(self) -> bool:
        """Whether trainers that cannot be asked to save have just saved, or will not in time."""
        attempt = self.attempt
        return not attempt.ranks.uses_barrier and (
            attempt.assembler.whole_saves > self.saves_before
            or (attempt.job.is_script and not attempt.ranks.has_called)
            or attempt.is_cancelled_for(bounds.CANCEL_WITHOUT_BARRIER_S)
        )

    def _stop_by(self, deadline: float, stop: Stop) -> State:
        """The earlier deadline holds. The later reason does too, unless it follows a cancel."""
        self.deadline = min(self.deadline, deadline)
        if self.attempt.stop and self.attempt.stop.outcome == "cancelled":
            return self
        return super()._stop_by(self.deadline, stop)


@dataclass(eq=False)
class Failing(UnderWay):
    """Waits briefly for the other ranks' errors, since one of them may have caused the first."""

    since: float

    def on_tick(self) -> State:
        super().on_tick()
        attempt, ranks = self.attempt, self.attempt.ranks
        patience_s = diagnosis.patience_s(attempt.errors[0], attempt.job.backend != "none")
        if attempt.now < self.since + patience_s and not ranks.have_reached(Phase.FAILED):
            return self
        if not (ranks.recovery and rescue_plan.can_help(attempt.all_errors()[0])):
            return self._kill_trainers()
        if ranks.recovery == Recovery.INEXACT:
            attempt.rescue = rescue_plan.INEXACT
            return self._kill_trainers()
        attempt.send(m.Freeze())
        return Freezing(attempt, attempt.now + bounds.FROZEN_S, answers={})


@dataclass(eq=False)
class Rescuing(UnderWay):
    """Tries to save the last steps: from a surviving trainer, or else from snapshots in memory."""

    deadline: float
    answers: dict[int, m.Frozen]

    def on_tick(self) -> State:
        super().on_tick()
        if self.attempt.is_cancelled_for(bounds.CANCEL_STEP_S):
            return self._give_up("a cancel left no time")
        if self.attempt.ranks.recovery == Recovery.INEXACT:
            return self._give_up(rescue_plan.INEXACT)
        return self._proceed()

    def _proceed(self) -> State:
        raise NotImplementedError

    def _on_answer(self, rank: int, news: m.News) -> State:
        match news:
            case m.Frozen():
                self.answers[rank] = news
            case m.NotRescued(why):
                return self._fall_back(rescue_plan.refusal(rank, why))
        return self

    def _on_last_part(self, save: Save) -> State:
        return self._kill_trainers() if save.rescued_from else super()._on_last_part(save)

    def _fall_back(self, why_no_peer: str) -> State:
        """No survivor can save the last steps, so try the snapshots."""
        ranks = self.attempt.ranks
        answers = {rank: self.answers[rank] for rank in ranks.reachable() & self.answers.keys()}
        if plan := rescue_plan.from_memory(answers, len(ranks.each), why_no_peer):
            return self._order(plan, RescuingFromMemory)
        return self._give_up(why_no_peer)

    def _order(self, plan: rescue_plan.Plan, following: type[AwaitingRescue]) -> State:
        attempt = self.attempt
        if plan.step <= attempt.saved_step:
            return self._give_up(plan.why_no_peer or None)
        attempt.rescue = plan
        attempt.send(plan.order, plan.rank)
        return following(attempt, attempt.now + bounds.RESCUE_S, self.answers, plan)

    def _give_up(self, why: str | None) -> State:
        self.attempt.rescue = why
        return self._kill_trainers()


class Freezing(Rescuing):
    """Waits for every worker to freeze its trainer, and to say what it still holds."""

    def _proceed(self) -> State:
        attempt, ranks = self.attempt, self.attempt.ranks
        if attempt.now <= self.deadline and not ranks.all_reachable_are_in(self.answers):
            return self
        match plan := rescue_plan.from_peer(self.answers, ranks.statuses(), attempt.killed):
            case str():
                return self._fall_back(plan)
            case _:
                return self._order(plan, RescuingFromPeer)


@dataclass(eq=False)
class AwaitingRescue(Rescuing):
    """Waits for the offers of the ranks that the plan asks, unless one of those ranks is lost."""

    plan: rescue_plan.Plan

    def _proceed(self) -> State:
        rank, ranks = self.plan.rank, self.attempt.ranks.each
        asked = ranks if rank is None else [ranks[rank]]
        if self.attempt.now > self.deadline or any(each.is_lost for each in asked):
            return self._fall_back(f"rank {rank} did not finish its save")
        return self


class RescuingFromPeer(AwaitingRescue):
    """One survivor copies the whole checkpoint."""


class RescuingFromMemory(AwaitingRescue):
    """Every worker offers its part of a snapshot. There is nothing further to fall back on."""

    def _fall_back(self, why_no_peer: str) -> State:
        return self._kill_trainers()


# After the trainers are killed


@dataclass(eq=False)
class Draining(UnderWay):
    """The trainers are killed, and each save is committed, dropped or left to the next attempt.

    The subclasses are its waits, in order. Each gives up on whatever has not come in time.
    """

    awaited: set[int] = field(default_factory=set)
    """The ranks whose workers have yet to answer."""
    waits_for: ClassVar[str]
    timeout_s: ClassVar[float] = math.inf
    after_cancel_s: ClassVar[float] = bounds.BRIEF_WAIT_S
    """How long the wait may last even when a cancel's grace period is over."""

    def __post_init__(self) -> None:
        self._since = self.attempt.now

    def fail(self, error: Error) -> UnderWay:
        is_from_our_kill = error.kind in ("collective", "exit", "exception")
        return super().fail(error) if self.attempt.errors or not is_from_our_kill else self

    def on_tick(self) -> State:
        super().on_tick()
        attempt, waited_s = self.attempt, self.attempt.now - self._since
        is_cut = waited_s >= self.after_cancel_s and attempt.is_cancelled_for(
            bounds.CANCEL_UPLOAD_S
        )
        is_over = self._is_done() or is_cut or waited_s >= self.timeout_s
        if waited_s > bounds.BRIEF_WAIT_S:
            attempt.do(e.WaitFor(None if is_over else self.waits_for))
        return self._end_wait() if is_over else self

    def _is_done(self) -> bool:
        return all(self.attempt.ranks.each[rank].is_lost for rank in self.awaited)

    def _end_wait(self) -> State:
        return self

    def _has_killed_trainer(self, rank: int) -> bool:
        return True

    def _kill_silent_workers(self, reason: str) -> None:
        for rank in sorted(self.awaited & self.attempt.ranks.reachable()):
            self.attempt.forget_worker(rank)
            self.attempt.do(e.KillWorker(rank, reason))


class AwaitingTrainers(Draining):
    waits_for, timeout_s = "the trainers to end", bounds.TRAINERS_END_S

    def _on_answer(self, rank: int, news: m.News) -> State:
        if isinstance(news, m.Stopped):
            self.awaited.discard(rank)
        return self

    def _has_killed_trainer(self, rank: int) -> bool:
        return rank not in self.awaited

    def _end_wait(self) -> State:
        attempt = self.attempt
        self._kill_silent_workers("could not kill its trainer")
        attempt.do(e.ShutDownDatasets())
        if not attempt.errors:
            self._check_saves()
        attempt.pending.drop(lambda save: bool(save.missing))
        self._check_last_step_is_saved()
        return AwaitingUploads(attempt)

    def _check_last_step_is_saved(self) -> None:
        """A trainer that calls `os._exit(0)` looks finished, but `State` could not save its end."""
        attempt = self.attempt
        done = max(rank.status.begun_step for rank in attempt.ranks.each) - 1
        if attempt.is_finished and not attempt.errors and done > attempt.saved_step:
            message = (
                f"the program ended before State could save step {done}. Train on the main "
                "thread, and end with return or sys.exit in place of os._exit."
            )
            self.fail(Error("ControllerError", message, "final"))


class AwaitingUploads(Draining):
    """This wait has no timeout: storage bounds each of its calls, and a large upload takes long."""

    waits_for, after_cancel_s = "the last save to be stored", 0

    def _is_done(self) -> bool:
        return self.attempt.pending.is_idle or self._may_hand_over()

    def _end_wait(self) -> State:
        if self._may_hand_over():
            return AwaitingAbandons(self.attempt)
        self.attempt.pending.drop_unstored()
        return AwaitingCommits(self.attempt)

    def _may_hand_over(self) -> bool:
        """Whether to leave the pending saves to the next attempt, which restores from memory.

        Only `State` is known to read its files through relight, and not from their URL.
        """
        attempt, errors = self.attempt, self.attempt.all_errors()
        is_stopped = attempt.stop and not attempt.is_finished
        goes_on = rescue_plan.can_help(errors[0]) if errors else is_stopped
        is_at_risk = (
            attempt.cancel or attempt.cluster_down or attempt.assembler.is_waiting_for_warned_ranks
        )
        return bool(goes_on and not is_at_risk and attempt.ranks.recovery > Recovery.STORAGE)


class AwaitingCommits(Draining):
    waits_for = "the last save to be committed"
    timeout_s = after_cancel_s = bounds.LAST_COMMIT_S

    def _is_done(self) -> bool:
        return self.attempt.pending.is_idle

    def _end_wait(self) -> State:
        attempt = self.attempt
        attempt.pending.drop(lambda save: True)
        if not attempt.pending.needs_clean_up:
            return AwaitingAbandons(attempt)
        attempt.send(m.Abandon())
        return AwaitingAbandons(attempt, attempt.ranks.reachable())


class AwaitingAbandons(Draining):
    """Waits until no upload of a dropped save is running, so that its files can be deleted."""

    waits_for, timeout_s = "uploads to be given up", bounds.ABANDON_S

    def _on_answer(self, rank: int, news: m.News) -> State:
        if isinstance(news, m.Abandoned):
            self.awaited.discard(rank)
        return self

    def _end_wait(self) -> State:
        attempt, ranks = self.attempt, self.attempt.ranks
        self._kill_silent_workers("could not give up its upload")
        if attempt.is_finished and (step := attempt.dropped_earlier_step) > attempt.saved_step:
            lost = f"the save of step {step} was lost before it was stored"
            self.fail(Error("StorageError", lost, "storage"))
        one_a_node = {ranks.each[rank].node: rank for rank in sorted(ranks.reachable())}.values()
        for rank in one_a_node:
            attempt.send(m.StoreOutputs(), rank)
        return AwaitingOutputs(attempt, set(one_a_node))


class AwaitingOutputs(Draining):
    waits_for = "the trainers' files to be stored"

    def _on_answer(self, rank: int, news: m.News) -> State:
        if isinstance(news, m.OutputsStored):
            self.awaited.discard(rank)
            if news.left:
                self.attempt.do(e.Warn(f"{news.left}."))
            if news.unstored:
                self._note_unstored(news.unstored)
        return self

    def _end_wait(self) -> State:
        attempt = self.attempt
        for host in (attempt.ranks.each[rank].host for rank in sorted(self.awaited)):
            self._note_unstored(f"{host} was still storing files, and finishes alone if it can.")
        if any(error.kind == "lost" for error in attempt.errors):
            attempt.do(e.ProbeCluster())
        delete_all_but = (
            attempt.pending.begin_clean_up() if attempt.pending.needs_clean_up else None
        )
        attempt.do(e.CleanUp(attempt.assembler.contested_step, delete_all_but))
        return CleaningUp(attempt)

    def _note_unstored(self, problem: str) -> None:
        self.attempt.unstored.append(problem)
        self.attempt.do(e.Warn(problem))


class CleaningUp(Draining):
    """Waits for the files of dropped saves to be deleted, and then sums the attempt up."""

    waits_for, after_cancel_s = "storage to be cleaned up", math.inf

    def on_event(self, event: e.Event) -> State:
        if isinstance(event, e.CleanedUp):
            return Ended(self.attempt, self._record(event.saved_step))
        return super().on_event(event)

    def _is_done(self) -> bool:
        return False

    def _record(self, committed_step: int) -> AttemptEnded:
        attempt, stop = self.attempt, self.attempt.stop
        (outcome, _), errors, note = self.outcome(), attempt.all_errors(), None
        pending_step = newest.step if (newest := attempt.pending.newest) else None
        saved_step = committed_step if pending_step is None else pending_step
        reached = max((pace.last_step for pace in attempt.ranks.paces()), default=saved_step)
        if outcome in ("cancelled", "preempted", "resized") or (stop and attempt.cluster_down):
            note = diagnosis.stop_note(stop, saved_step, reached, attempt.is_plain_script)
        elif attempt.rescue:
            note = rescue_plan.note(attempt.rescue, saved_step, reached)
        return AttemptEnded(
            outcome=outcome,
            error=errors[0] if errors else None,
            consequences=errors[1:],
            note=note,
            unstored=tuple(attempt.unstored),
            pending_step=pending_step,
            progress=attempt.ranks.progress(),
        )


@dataclass(eq=False)
class Ended(State):
    record: AttemptEnded

    def outcome(self) -> tuple[Outcome, str]:
        record = self.record
        return record.outcome, str(record.error or record.note or "every rank returned")


class Storing(State):
    """No attempt follows, so the run waits for the saves that were left to a next attempt."""

    def on_event(self, event: e.Event) -> State:
        if isinstance(event, e.CancelRequested):
            self.attempt.cancel = event
        return self

    def on_tick(self) -> State:
        if self.attempt.is_cancelled_for(bounds.CANCEL_UPLOAD_S):
            self.attempt.pending.drop_unstored()
        return super().on_tick()
