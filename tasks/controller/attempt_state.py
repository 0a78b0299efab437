"""One attempt as a state machine: events go in, and commands come out.

It does no I/O, reads no clock and starts no thread. An event changes what is known, and at each
`Tick` the present state acts on that. `states.py` draws the states.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from relight.schema import bounds
from relight.schema.attempt import Outcome
from relight.schema.errors import ClusterLost, ControllerError, Error, StartFailed
from relight.schema.job.model import Job
from relight.schema.records import AttemptEnded
from relight.schema.run import Run
from relight.tasks.checkpointing.assembler import Assembler
from relight.tasks.checkpointing.pending import PendingSaves, Save
from relight.tasks.checkpointing.save_timer import SaveTimer
from relight.tasks.controller import diagnosis, rescue_plan
from relight.tasks.controller import events as e
from relight.tasks.controller.cancel import Cancelled
from relight.tasks.controller.rank_states import Phase, RankStates
from relight.tasks.controller.states import (
    Drain,
    Draining,
    Ended,
    Failing,
    Rescuing,
    Running,
    Starting,
    State,
    Stop,
    Stopping,
    Storing,
)
from relight.tasks.controller.step_barrier import Gather, StepBarrier
from relight.tasks.protocol import messages as m
from relight.training.session import Recovery

MAX_CLUSTER_LOSSES = 3
"""In the start of one attempt, which the failure policy does not see."""


class AttemptState:
    def __init__(self, job: Job, run: Run, pending: PendingSaves, timer: SaveTimer) -> None:
        """`run` is as it stood before this attempt. `pending` and `timer` last across attempts."""
        self.number = len(run.attempts) + 1
        self.state: State = Starting()
        self.wake_at = -math.inf
        """When the next `Tick` is due, if nothing happens before."""
        self._job, self._term, self._pending, self._timer = job, run.term, pending, timer
        self._commands: list[e.Command] = []
        self._now = self._check_at = 0.0
        self._listen_serial, self._committed_step = 0, run.saved_step
        self._restoring: Save | None = None
        """The restore point, for as long as it is being uploaded."""
        self._has_lost_a_save = False
        self._replayed = next(iter(run.replayed), None)
        self._lost_step = 0
        """Of an earlier attempt's save that was given up after this one had begun."""
        # What the world has said. It holds in every state.
        self._cancel: e.CancelRequested | None = None
        self._notices: dict[str, e.NodeWarned] = {}
        self._cluster_down: str | None = None
        self._killed: set[int] = set()
        """The ranks whose running trainers were ended by a signal, or lost with their workers."""
        self._assign_ranks(RankStates())

    def handle(self, event: e.Event, now: float) -> list[e.Command]:
        """Raises `StartFailed`, `ClusterLost` or `Cancelled` if the attempt cannot start."""
        self._now, self._commands = now, []
        match event, self.state:
            case e.WorkerNews(worker, batch), _:
                for news in batch:
                    self._hear_worker(worker, news)
            case e.CommitWritten(), _:
                self._note_commit(self._pending.end_commit())
            case e.Connected(is_anew=True) | e.Disconnected(), _:
                for worker in self._pending.uploaders:
                    self._pending.lose(worker)
                if isinstance(self.state, Starting):
                    self._start(self.state, event)
            case e.RunEnding(), _:
                self.state = Storing()
            case e.CancelRequested(), Storing():
                self._cancel = event
            case _, Starting() as state:
                self._start(state, event)
            case _, Running() | Stopping() | Failing() | Rescuing() | Draining():
                self._observe(event)
        if isinstance(event, e.Tick):
            self.wake_at = now + bounds.TICK_S
            self._act()
        return self._commands

    @property
    def errors(self) -> tuple[Error, ...]:
        """The cause first. Ray kills the workers of a cluster that it loses, so that outranks."""
        errors = self.state.errors if isinstance(self.state, Failing | Rescuing | Draining) else ()
        if self._cluster_down and (errors or not self._is_finished):
            return diagnosis.cause_first(
                [Error("ClusterLost", self._cluster_down, "lost"), *errors]
            )
        return errors

    @property
    def outcome(self) -> tuple[Outcome, str]:
        """How the attempt ends and why, by all that is known once its trainers are killed."""
        if isinstance(self.state, Ended):
            record = self.state.record
            return record.outcome, str(record.error or record.note or "every rank returned")
        cause, stop = next(iter(self.errors), None), self._stop
        why = str(cause or (stop.reason if stop else "every rank returned"))
        return diagnosis.outcome(cause, stop, self._is_finished, self._notices), why

    def _hear_worker(self, worker: str, news: m.News) -> None:
        if (rank := self._ranks.rank_of.get(worker)) is not None:
            if isinstance(self.state, Starting):
                self._hear_at_start(rank, news)
            elif not (isinstance(self.state, Ended | Storing) or self._ranks.each[rank].is_lost):
                self._hear(rank, news)
        self._pending.hear(worker, news)

    # Starting

    def _start(self, state: Starting, event: e.Event) -> None:
        timeout_s = self._job.failure.start_timeout_s
        match state.waits_for, event:
            case _, e.CancelRequested(reason):
                raise Cancelled(reason)
            case "cluster", e.Tick():
                self._do(e.Connect())
            case "cluster", e.Connected():
                self.state = replace(state, waits_for="workers", deadline=self._now + timeout_s)
                self._do(e.Place(self._pending.uploaders))
            case "cluster", _:
                pass
            case _, e.ClusterDown(reason):
                if (losses := state.cluster_losses + 1) > MAX_CLUSTER_LOSSES:
                    raise ClusterLost(f"{reason}, {losses} times as workers started.")
                self.state = Starting(cluster_losses=losses)
                self._do(e.Warn(f"The cluster is lost: {reason}."))
            case _, e.NewWorkerFailed(Error(kind="bug", message=message)):
                raise StartFailed(f"A worker cannot start {message}")
            case "workers", e.Tick():
                self._do(e.Place(self._pending.uploaders))
            case "workers", e.Unplaced(what, lacks_room):
                if self._now > state.deadline:
                    raise StartFailed(
                        f"Gave up after {timeout_s:g} s of waiting for {what}. "
                        "Add nodes, ask for less, or raise failure.start_timeout_s."
                    )
                self._do(e.WaitFor(f"{what} (for up to {timeout_s:g} s)" if lacks_room else what))
            case "workers", e.Placed(workers, nodes, hosts):
                self._assign_ranks(RankStates(workers, nodes, hosts))
                self.state = replace(state, waits_for="rendezvous")
                self._listen_serial += 1
                self._send(m.Listen(self._listen_serial), rank=0)
            case "datasets", e.Tick():
                if self._now > state.deadline:
                    raise StartFailed(
                        f"The job's dataset functions did not return within {timeout_s:g} s. "
                        "Keep them lazy, or raise failure.start_timeout_s."
                    )
                self._do(e.WaitFor("the job's dataset functions to return"))
            case "datasets", e.DatasetsSplit(error):
                self._launch(None if error else state.rendezvous)
                if error:
                    self._fail(error)

    def _hear_at_start(self, rank: int, news: m.News) -> None:
        timeout_s = self._job.failure.start_timeout_s
        match self.state, news:
            case Starting("rendezvous") as state, m.Listening(serial=self._listen_serial):
                deadline = self._now + timeout_s
                self.state = replace(
                    state, waits_for="datasets", deadline=deadline, rendezvous=news
                )
                self._do(e.SplitDatasets())
            case Starting("rendezvous") as state, m.Lost():
                self.state = replace(state, waits_for="workers")
            case Starting("datasets"), m.Lost(reason):
                # It counts as a failure, or a dataset that kills its node would do so for ever.
                self._pending.lose(self._ranks.each[rank].worker)
                self._launch(None)
                self._lose(rank, reason)

    def _assign_ranks(self, ranks: RankStates) -> None:
        size, workers = len(ranks.each), list(ranks.rank_of)
        self._ranks = ranks
        self._barrier = StepBarrier(size, self._send)
        self._gather = Gather(size)
        self._assembler = Assembler(self._pending, self._term, self.number, workers, self._send)

    def _launch(self, rendezvous: m.Listening | None) -> None:
        self.state, self._restoring = Running(), self._pending.newest
        self._check_at = self._now + bounds.TICK_S
        self._pending.forget_holders(but=self._ranks.rank_of)
        self._do(e.WaitFor(None), e.Launch(rendezvous))

    # What becomes known once the trainers are started

    def _observe(self, event: e.Event) -> None:
        match event:
            case e.Launched(run):
                self._committed_step = run.saved_step
                self._timer.begin_attempt(run, self._now)
            case e.CancelRequested(reason, at) if event != self._cancel:
                self._cancel = event
                stop = Stop("cancelled", f"cancelled by {reason}")
                self._stop_by(at + bounds.CANCEL_STEP_S, stop)
            case e.NodeWarned(node) if node in self._ranks.nodes and node not in self._notices:
                self._note_notice(event)
            case e.ClusterDown(reason) if not self._cluster_down:
                self._cluster_down = reason
                self._stop_by(self._now + bounds.HEADLESS_SAVE_S, Stop("failed", reason))
            case e.Grown(size) if isinstance(self.state, Running):
                why = f"growing from {len(self._ranks.each)} to {size} workers"
                self._stop_by(math.inf, Stop("resized", why))
            case e.Stacks(stacks, is_stall) if isinstance(self.state, Running | Stopping):
                self._diagnose(stacks, is_stall)
            case e.NewWorkerFailed(error):
                self._do(e.Warn(f"A new worker cannot start {error.message}"))
            case e.CallbackFailed(error) if self._has_failed or self._cancel:
                self._do(e.Warn(str(error), to_callbacks=False))
            case e.CallbackFailed(error):
                self._fail(error)
            case e.CleanedUp(saved_step):
                self._end(saved_step)

    def _hear(self, rank: int, news: m.News) -> None:
        match news, self.state:
            case m.Status(attempt=self.number), _:
                if news.uses_barrier and not self._ranks.uses_barrier:
                    self._timer.begin_training(self._now)
                    self._timer.update_intervals(self._now, news.recovery)
                self._ranks.update(rank, news)
            case m.Output(points=points), _:
                self._ranks.note_metrics(rank, points)
            case m.Held(passed), _:
                self._barrier.held(rank, passed)
            case m.Gathering(), _:
                if values := self._gather.join(rank, news, self._now):
                    self._send(m.Gathered(values))
            case m.Offer(), _:
                self._take_offer(rank, news)
            case m.Frozen(), Rescuing(answers=answers):
                answers[rank] = news
            case m.NotRescued(why), Rescuing() as state:
                self._try_next_source(state, rescue_plan.refusal(rank, why))
            case m.Snapshotted(cost_s), _:
                self._timer.snapshotted(cost_s, len(self._ranks.each), self._now)
            case m.Stopping(parked), _:
                self._ranks.advance(rank, Phase.PARKED if parked else Phase.SAVING_TO_STOP)
            case m.Returned(), _:
                self._ranks.advance(rank, Phase.RETURNED)
            case m.Failed(error), _:
                self._note_failure(rank, error)
            case m.Lost(reason), _:
                self._lose(rank, reason)
            case (m.Stopped(), Draining(waits_for=Drain.TRAINERS) as state) | (
                m.Abandoned(),
                Draining(waits_for=Drain.ABANDONS) as state,
            ):
                state.awaited.discard(rank)
            case m.OutputsStored(left, unstored), Draining(waits_for=Drain.OUTPUTS) as state:
                state.awaited.discard(rank)
                if left:
                    self._do(e.Warn(f"{left}."))
                if unstored:
                    self._note_unstored(unstored)

    def _note_failure(self, rank: int, error: Error) -> None:
        ranks, is_first = self._ranks, not self._has_failed
        if rescue_plan.is_a_kill(error):
            self._killed.add(rank)
        ranks.advance(rank, Phase.FAILED)
        self._fail(error := replace(error, rank=rank, node=ranks.each[rank].node))
        if is_first and isinstance(self.state, Failing):
            nodes = [each.node for each in ranks.each]
            if cause := diagnosis.behind_timeout(error, ranks.statuses(), nodes):
                self._fail(cause)

    def _take_offer(self, rank: int, offer: m.Offer) -> None:
        try:
            save = self._assembler.offer(rank, offer)
        except ControllerError as mistake:
            self._fail_for(mistake)
            return
        match save, self.state:
            case Save(rescued_from="peer" | "memory"), Rescuing(choice=choice):
                self._kill_trainers(choice)
            case Save(), Running() if any(part.is_void for part in save.offers.values()):
                self._barrier.order_save()
            case Save(), _:
                self._timer.saved(self._now, max(part.stall_s for part in save.offers.values()))

    def _note_commit(self, save: Save) -> None:
        self._committed_step = save.step
        if self._replayed and save.step >= (self._replayed.diverged_at or 0):
            self._do(e.Warn(diagnosis.did_not_come_back(self._replayed)))
            self._replayed = None
        if not save.rescued_from:
            self._timer.save_committed(save.cost_s)
        if isinstance(self.state, Running):
            self._timer.update_intervals(self._now, self._ranks.recovery)

    def _note_notice(self, notice: e.NodeWarned) -> None:
        self._notices[notice.node] = notice
        if isinstance(self.state, Running | Stopping):
            ranks = enumerate(self._ranks.each)
            self._assembler.put_first([rank for rank, at in ranks if at.node in self._notices])
            names = ", ".join(sorted(node[:8] for node in self._notices))
            why = f"notice for node {names} ({notice.source})"
            self._stop_by(notice.deadline, Stop("preempted", why))

    def _lose(self, rank: int, reason: str) -> None:
        state, at = self.state, self._ranks.each[rank]
        is_killed = isinstance(state, Draining) and not (
            state.waits_for == Drain.TRAINERS and rank in state.awaited
        )
        is_done = is_killed or at.phase == Phase.RETURNED
        if at.phase < Phase.FAILED:
            self._killed.add(rank)
        if self._forget(rank) or not is_done:
            message = f"its worker on {at.host} (node {at.node[:8]}) {reason}"
            self._fail(Error("WorkerLost", message, "lost", rank, at.node))
        if isinstance(state, Draining) and state.waits_for != Drain.OUTPUTS:
            state.awaited.discard(rank)

    def _forget(self, rank: int) -> bool:
        """Wait for nothing more from this rank's worker. True if that costs a save."""
        self._ranks.each[rank].is_lost = True
        self._ranks.advance(rank, Phase.FAILED)
        self._barrier.lose(rank)
        return self._pending.lose(self._ranks.each[rank].worker)

    def _diagnose(self, stacks: Mapping[int, m.Stack], is_stall: bool) -> None:
        if is_stall:
            running = {
                rank: stacks[rank] for rank in sorted(stacks.keys() - self._ranks.returned())
            }
            nodes = [rank.node for rank in self._ranks.each]
            late = diagnosis.late_ranks(self._ranks.statuses())
            timeout_s = self._job.failure.stall_timeout_s or 0
            by_activity = self._is_plain_script
            self._fail(diagnosis.stall(running, late, timeout_s, nodes, by_activity=by_activity))
        # Ranks that skipped a save may wait in a collective for those that wait in the save.
        elif (missing := self._gather.missing) and all(
            diagnosis.is_in_collective(stacks[rank]) for rank in missing
        ):
            self._fail_for(self._gather.skipped_by(missing))

    # The ways out of Running

    def _stop_by(self, deadline: float, stop: Stop) -> None:
        """Have the trainers save and stop. A later reason replaces an earlier, but not a cancel."""
        match state := self.state:
            case Running():
                self.state = Stopping(stop, deadline, self._assembler.whole)
            case Stopping(Stop("cancelled")):
                self.state = replace(state, deadline=min(state.deadline, deadline))
                return
            case Stopping():
                self.state = Stopping(stop, min(state.deadline, deadline), self._assembler.whole)
            case _:
                return
        self._do(e.Say(f"{stop.reason[0].upper()}{stop.reason[1:]}: saving, then stopping."))
        if stop.outcome != "resized":
            self._assembler.is_hurried = True
            self._send(m.Hurry())
        if isinstance(state, Running):
            self._barrier.order_save(stop=True)

    def _fail(self, error: Error) -> None:
        state = self.state
        before = state.errors if isinstance(state, Failing | Rescuing | Draining) else ()
        errors = diagnosis.cause_first([*before, error])
        if isinstance(state, Rescuing | Draining):
            if not before and error.kind in ("collective", "exit", "exception"):
                return  # our own kill has caused it
            self.state = replace(state, errors=errors)
        else:
            since = state.since if isinstance(state, Failing) else self._now
            deadline = since + diagnosis.patience_s(errors[0], self._job.backend != "none")
            self.state = Failing(self._stop, errors, since, deadline)
        if error in errors and all(earlier.kind != error.kind for earlier in before):
            if error.kind == "collective":
                self._do(e.SuspectWorkers())
            elif error.kind == "lost":
                self._do(e.ProbeCluster())

    def _fail_for(self, mistake: ControllerError) -> None:
        self._fail(Error("ControllerError", str(mistake), "controller"))

    # What each state does as time passes

    def _act(self) -> None:
        if isinstance(self.state, Storing) and self._is_cancelled_for(bounds.CANCEL_UPLOAD_S):
            self._pending.drop(lambda save: not save.is_stored)
        self._move_saves_on()
        if isinstance(self.state, Running):
            self._order_save_if_due()
        if isinstance(self.state, Running | Stopping) and self._now >= self._check_at:
            self._check_at = self._now + bounds.TICK_S
            self._check_ranks()
        if isinstance(self.state, Running | Stopping | Failing) and self._is_over():
            self._end_training()
        if isinstance(self.state, Rescuing):
            self._go_on_rescuing(self.state)
        while isinstance(state := self.state, Draining) and self._has_waited(state):
            self._drain_further(state)
            self._move_saves_on()

    def _move_saves_on(self) -> None:
        pending, restoring = self._pending, self._restoring
        self._assembler.tidy(pending.writing.step if pending.writing else self._committed_step)
        while pending.dropped:
            self._note_drop(pending.dropped.popleft())
        if save := pending.begin_commit():
            # It goes first, as a command that raises would leave it undone for ever.
            self._commands.insert(0, e.WriteCommit(save.as_commit(), self._ranks.progress()))
        is_settled = restoring and (restoring.is_stored or restoring not in pending.saves.values())
        if is_settled and isinstance(self.state, Running | Stopping):
            self._restoring = None
            self._send(m.UploadEnded())

    def _note_drop(self, save: Save) -> None:
        if save.attempt < self.number or isinstance(self.state, Ended | Storing):
            self._do(e.Warn(f"The save of step {save.step} was given up before it was stored."))
            if not isinstance(self.state, Starting):
                self._lost_step = max(self._lost_step, save.step)
        elif not any(part.is_void for part in save.offers.values()):
            self._has_lost_a_save = True

    def _order_save_if_due(self) -> None:
        if self._barrier.is_under_way or not self._ranks.uses_barrier:
            return
        timer = self._timer
        save_at = timer.save_due_at if self._pending.is_idle else math.inf
        if self._now >= save_at:
            timer.save_ordered(self._now, is_obeyed=self._ranks.recovery > Recovery.STORAGE)
            self._barrier.order_save()
        elif self._now >= timer.snapshot_due_at:
            timer.snapshot_ordered()
            self._barrier.order_save(upload=False)
        else:
            self.wake_at = min(self.wake_at, save_at, timer.snapshot_due_at)

    def _check_ranks(self) -> None:
        """These look at every rank, so they run a few times a second and not at every tick."""
        ranks = self._ranks
        self._do(e.ShowProgress(ranks.progress(), ranks.total_steps))
        self._timer.update_intervals(self._now, ranks.recovery)
        self._check_saves()
        if self._gather.is_overdue(self._now):
            self._do(e.DumpStacks(is_stall=False))
        if diagnosis.watches_for_stalls(self._job, ranks.has_called):
            timeout_s, quiet_s = self._job.failure.stall_timeout_s, ranks.quiet_s()
            step_s = next((pace.step_s for pace in ranks.paces()), 0)
            what = diagnosis.silence(quiet_s, step_s, timeout_s, by_activity=self._is_plain_script)
            self._do(e.WaitFor(what))
            if timeout_s and quiet_s > timeout_s:
                self._do(e.DumpStacks(is_stall=True))
        if isinstance(self.state, Running) and not ranks.returned():
            self._do(e.Grow(self._pending.uploaders))

    def _check_saves(self) -> None:
        """Fail if a rank will plainly never take its part in a save."""
        statuses, returned = self._ranks.statuses(), self._ranks.returned()
        try:
            self._gather.check(statuses, returned)
            self._assembler.check_shards(statuses, returned)
        except ControllerError as mistake:
            self._fail_for(mistake)

    def _is_over(self) -> bool:
        """Whether the trainers have nothing more to do."""
        ranks = self._ranks
        if ranks.have_reached(Phase.FAILED):
            return True
        match self.state:
            case Failing(deadline=deadline):
                return self._now >= deadline
            case Stopping(deadline=deadline, saves_before=saves_before):
                # Trainers that cannot be asked to save are stopped at the best moment there is.
                is_best_moment = not ranks.uses_barrier and (
                    self._assembler.whole > saves_before
                    or (self._job.is_script and not ranks.has_called)
                    or self._is_cancelled_for(bounds.CANCEL_WITHOUT_BARRIER_S)
                )
                has_stopped = ranks.have_stopped(self._assembler.has_stop_save)
                return has_stopped or is_best_moment or self._now > deadline
        return False

    def _end_training(self) -> None:
        state, recovery = self.state, self._ranks.recovery
        if not (isinstance(state, Failing) and recovery and rescue_plan.can_help(self.errors[0])):
            self._kill_trainers()
        elif recovery == Recovery.INEXACT:
            self._kill_trainers(rescue_plan.INEXACT)
        else:
            self.state = Rescuing(state.stop, state.errors, self._now + bounds.FROZEN_S)
            self._send(m.Freeze())

    # Rescuing

    def _go_on_rescuing(self, state: Rescuing) -> None:
        ranks, is_late = self._ranks, self._now > state.deadline
        if self._is_cancelled_for(bounds.CANCEL_STEP_S):
            self._kill_trainers("a cancel left no time")
        elif ranks.recovery == Recovery.INEXACT:
            self._kill_trainers(rescue_plan.INEXACT)
        elif state.choice:
            asked = ranks.each if state.choice.rank is None else [ranks.each[state.choice.rank]]
            if is_late or any(rank.is_lost for rank in asked):
                self._try_next_source(state, f"rank {state.choice.rank} did not finish its save")
        elif is_late or ranks.are_among(state.answers):
            choice = rescue_plan.from_peer(state.answers, ranks.statuses(), self._killed)
            if isinstance(choice, str):
                self._try_next_source(state, choice)
            else:
                self._rescue(state, choice)

    def _try_next_source(self, state: Rescuing, why: str) -> None:
        if state.choice and state.choice.rank is None:
            self._kill_trainers(state.choice)
            return
        answers = {rank: state.answers[rank] for rank in self._ranks.reachable() & {*state.answers}}
        if isinstance(choice := rescue_plan.from_memory(answers, len(self._ranks.each), why), str):
            self._kill_trainers(choice)
        else:
            self._rescue(state, choice)

    def _rescue(self, state: Rescuing, choice: rescue_plan.Choice) -> None:
        if choice.step <= self._saved_step:
            self._kill_trainers(choice.why_no_peer or None)
        else:
            self.state = replace(state, choice=choice, deadline=self._now + bounds.RESCUE_S)
            self._send(choice.order, choice.rank)

    # Draining

    def _kill_trainers(self, rescued: rescue_plan.Choice | str | None = None) -> None:
        state, ranks = self.state, self._ranks
        by_signal = isinstance(state, Stopping) and self._is_plain_script
        errors = state.errors if isinstance(state, Failing | Rescuing) else ()
        self.state = Draining(
            self._stop, errors, Drain.TRAINERS, self._now, ranks.reachable(), rescued
        )
        self._send(m.Stop(bounds.SCRIPT_GRACE_S if by_signal else 0))
        self._do(e.WaitFor(None), e.ShowProgress(ranks.progress(), ranks.total_steps))

    def _has_waited(self, state: Draining) -> bool:
        match wait := state.waits_for:
            case Drain.UPLOADS:
                is_done = self._pending.is_idle or self._may_hand_over
            case Drain.COMMITS:
                is_done = self._pending.is_idle
            case Drain.CLEAN_UP:
                is_done = False
            case _:
                is_done = all(self._ranks.each[rank].is_lost for rank in state.awaited)
        waited_s = self._now - state.since
        is_cut = waited_s >= wait.after_cancel_s and self._is_cancelled_for(bounds.CANCEL_UPLOAD_S)
        is_over = is_done or is_cut or waited_s >= wait.timeout_s
        if waited_s > bounds.BRIEF_WAIT_S:
            self._do(e.WaitFor(None if is_over else wait.what))
        return is_over

    def _drain_further(self, state: Draining) -> None:
        """Give up on what has not come, and begin the next wait."""
        pending = self._pending
        match state.waits_for:
            case Drain.TRAINERS:
                self._kill_workers(state.awaited, "could not kill its trainer")
                self._do(e.ShutDownDatasets())
                if not state.errors:
                    self._check_saves()
                pending.drop(lambda save: bool(save.missing))
                self._check_last_step_is_saved()
                self._wait_for(Drain.UPLOADS)
            case Drain.UPLOADS if self._may_hand_over:
                self._wait_for(Drain.ABANDONS)
            case Drain.UPLOADS:
                pending.drop(lambda save: not save.is_stored)
                self._wait_for(Drain.COMMITS)
            case Drain.COMMITS:
                pending.drop(lambda save: True)
                if pending.needs_sweep:
                    self._send(m.Abandon())
                self._wait_for(
                    Drain.ABANDONS, self._ranks.reachable() if pending.needs_sweep else ()
                )
            case Drain.ABANDONS:
                self._kill_workers(state.awaited, "could not give up its upload")
                if self._is_finished and self._lost_step > self._saved_step:
                    lost = f"the save of step {self._lost_step} was lost before it was stored"
                    self._fail(Error("StorageError", lost, "storage"))
                reachable = sorted(self._ranks.reachable())
                one_a_node = {self._ranks.each[rank].node: rank for rank in reachable}.values()
                for rank in one_a_node:
                    self._send(m.StoreOutputs(), rank)
                self._wait_for(Drain.OUTPUTS, one_a_node)
            case Drain.OUTPUTS:
                for host in (self._ranks.each[rank].host for rank in sorted(state.awaited)):
                    problem = f"{host} was still storing files, and finishes alone if it can."
                    self._note_unstored(problem)
                if any(error.kind == "lost" for error in state.errors):
                    self._do(e.ProbeCluster())
                sweep_but = pending.begin_sweep() if pending.needs_sweep else None
                self._do(e.CleanUp(self._assembler.contested_step, sweep_but))
                self._wait_for(Drain.CLEAN_UP)

    def _check_last_step_is_saved(self) -> None:
        """A trainer that calls `os._exit(0)` looks finished, but `State` could not save its end."""
        done = max(rank.status.begun_step for rank in self._ranks.each) - 1
        if self._is_finished and not self.errors and done > self._saved_step:
            message = (
                f"the program ended before State could save step {done}. Train on the main "
                "thread, and end with return or sys.exit in place of os._exit."
            )
            self._fail(Error("ControllerError", message, "final"))

    def _wait_for(self, wait: Drain, ranks: Iterable[int] = ()) -> None:
        assert isinstance(self.state, Draining)
        self.state = replace(self.state, waits_for=wait, since=self._now, awaited=set(ranks))

    def _kill_workers(self, ranks: set[int], reason: str) -> None:
        for rank in sorted(ranks):
            self._forget(rank)
            self._do(e.KillWorker(rank, reason))

    def _note_unstored(self, problem: str) -> None:
        assert isinstance(self.state, Draining)
        self.state = replace(self.state, unstored=(*self.state.unstored, problem))
        self._do(e.Warn(problem))

    def _end(self, saved_step: int) -> None:
        state = self.state
        assert isinstance(state, Draining)
        (outcome, _), errors, note = self.outcome, self.errors, None
        pending_step = self._pending.newest.step if self._pending.newest else None
        saved_step = saved_step if pending_step is None else pending_step
        reached = max((pace.last_step for pace in self._ranks.paces()), default=saved_step)
        if outcome in ("cancelled", "preempted", "resized") or (state.stop and self._cluster_down):
            note = diagnosis.stop_note(state.stop, saved_step, reached, self._is_plain_script)
        elif state.rescued:
            note = rescue_plan.note(state.rescued, saved_step, reached)
        self.state = Ended(
            AttemptEnded(
                outcome=outcome,
                error=errors[0] if errors else None,
                consequences=errors[1:],
                note=note,
                unstored=state.unstored,
                pending_step=pending_step,
                progress=self._ranks.progress(),
            )
        )

    @property
    def _stop(self) -> Stop | None:
        return (
            self.state.stop
            if isinstance(self.state, Stopping | Failing | Rescuing | Draining)
            else None
        )

    @property
    def _is_plain_script(self) -> bool:
        """Whether the trainers run a script that does not tell relight of each step."""
        return self._job.is_script and not self._ranks.uses_barrier

    @property
    def _has_failed(self) -> bool:
        return isinstance(self.state, Failing | Rescuing | Draining) and bool(self.state.errors)

    @property
    def _is_finished(self) -> bool:
        return self._ranks.have_reached(Phase.RETURNED) and not self._has_lost_a_save

    @property
    def _saved_step(self) -> int:
        return self._pending.newest.step if self._pending.newest else self._committed_step

    @property
    def _may_hand_over(self) -> bool:
        """Whether to leave the pending saves to the next attempt, which restores from memory.

        Only `State` is known to read its files through relight, and not from their URL.
        """
        errors = self.errors
        goes_on = (
            rescue_plan.can_help(errors[0]) if errors else self._stop and not self._is_finished
        )
        is_at_risk = self._cancel or self._cluster_down or self._assembler.awaits_the_first
        return bool(goes_on and not is_at_risk and self._ranks.recovery > Recovery.STORAGE)

    def _is_cancelled_for(self, seconds: float) -> bool:
        return self._cancel is not None and self._now - self._cancel.at > seconds

    def _send(self, message: m.Command, rank: int | None = None) -> None:
        self._commands.append(e.Send(message, rank))

    def _do(self, *commands: e.Command) -> None:
        self._commands += commands
