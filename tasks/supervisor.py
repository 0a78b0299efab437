"""Watches one attempt: hears the slots, orders saves and stops, and says how it ended."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from relight.schema.errors import ControllerError, Error
from relight.schema.events import Event
from relight.schema.records import AttemptEnded
from relight.schema.run import Commit, Outcome, now
from relight.storage import checkpoints
from relight.tasks import causes, outcomes
from relight.tasks.agreement import Agreement
from relight.tasks.cancel import STEP_GRACE_S, UPLOAD_GRACE_S
from relight.tasks.commits import Commits, ConflictingUrls
from relight.tasks.group import Group
from relight.tasks.ledger import Ledger
from relight.tasks.owner import Owner
from relight.tasks.policies import Policies
from relight.tasks.roster import Roster
from relight.tasks.slots import SlotHandle
from relight.tasks.worker import messages as m

TICK_S = 0.25
PEERS_S = 1
"""After an exception, for the other ranks to fail by themselves or hand over a save."""
CAUSE_S = 6
"""After a broken collective, for whatever broke it to show."""
SUSPECT_SILENCE_S = 4
UNGATED_CANCEL_S = 1
SCRIPT_GRACE_S = 5
STOP_S = 60
ABANDON_S = 2


class Supervisor:
    def __init__(
        self,
        owner: Owner,
        group: Group,
        policies: Policies,
        larger_size: Callable[[], int | None],
        restore: Commit | None,
    ) -> None:
        self._owner, self._group, self._job = owner, group, owner.job
        self._policies, self._larger_size = policies, larger_size
        self._slots: Sequence[SlotHandle] = group.ranks
        self._ranks = {slot: rank for rank, slot in enumerate(self._slots)}
        self._nodes = [slot.machine.id for slot in self._slots]
        self._attempt = len(owner.log.run.attempts)
        self._roster = Roster(len(self._slots))
        self._commits = Commits(
            owner.log.term, self._attempt, len(self._slots), lambda r, up: self._slots[r].tell(up)
        )
        pinned = restore.index if restore else None
        self._ledger = Ledger(owner.log, self._job.checkpoint, pinned, owner.inbox.put)
        self._errors: list[Error] = []
        self._failed_at = math.inf
        self._stop: outcomes.Stop | None = None
        self._warned: dict[str, m.Warned] = {}
        self._agreement = Agreement(len(self._slots), self._tell_all)
        self._killing = False
        self._bad_from_step: int | None = None
        self._ticked_at = self._saved_at = time.monotonic()
        self._interval_s = policies.save_interval_s(owner.log.run, now(), owner.save_cost_s)

    def supervise(self) -> tuple[Outcome, str]:
        """Return once the trainers have nothing more to do, with the reason."""
        while not self._is_over():
            self._listen(min(TICK_S, self._save_due_in_s()))
            if not self._errors:
                self._look_for_stop()
                self._order_save_if_due()
                if time.monotonic() - self._ticked_at >= TICK_S:
                    self._ticked_at = time.monotonic()
                    self._tick()
        why = self._stop.reason if self._stop else "every rank returned"
        return self._outcome(), str(causes.cause_first(self._errors)[0]) if self._errors else why

    def kill_trainers(self) -> None:
        self._killing = True
        by_signal = self._job.is_script and self._stop and not self._roster.gated
        self._tell_all(m.Stop(SCRIPT_GRACE_S if by_signal and not self._errors else 0))

    def settle(self, trainers_gone: Callable[[], None]) -> AttemptEnded:
        """Wait until the trainers are gone, and each of their saves is committed or abandoned."""
        try:
            self._wait("the trainers to end", self._all(self._roster.stopped), STOP_S)
            self._give_up_on_all_but(self._roster.stopped, "could not kill its trainer")
            trainers_gone()
            if not self._errors:
                self._check_shards()
            self._commits.drop_incomplete()
            self._wait("the last save to be stored", self._is_stored, math.inf)
            if not self._commits.is_idle:
                self._commits.drop_all()
            if self._commits.left_files:
                self._tell_all(m.Abandon())
                self._wait("uploads to be given up", self._all(self._roster.idle), ABANDON_S)
                self._give_up_on_all_but(self._roster.idle, "could not give up its upload")
        finally:
            self._ledger.close()
        self._tidy_storage()
        return self._record()

    def _listen(self, timeout_s: float) -> None:
        for slot, news in self._group.news(timeout_s):
            if slot in self._ranks:
                self._hear(self._ranks[slot], news)
            elif isinstance(news, m.Failed):
                self._owner.warn(f"A new worker cannot start {news.error.message}")
                slot.lost = "could not start"
        for commit in self._commits.take_ready():
            self._ledger.add(commit, self._roster.progress())
        for run in self._ledger.written():
            newest = run.checkpoints[-1]
            self._owner.tell("checkpoint", run, step=newest.step, metrics=newest.metrics)
        self._owner.check_not_replaced()
        if (error := self._owner.callbacks.take_error()) is not None:
            if self._errors or self._owner.cancel.is_requested():
                self._owner.tell_watchers(Event("warning", self._owner.run, message=str(error)))
            else:
                self.fail(error)

    def _hear(self, rank: int, news: m.News) -> None:
        match news:
            case m.Status() if news.attempt == self._attempt:
                if news.gated and not self._roster.gated:
                    self._saved_at = time.monotonic()
                self._roster.update(rank, news)
                self._owner.expect(news.total_steps)
            case m.Output(lines, points):
                self._roster.note_metrics(rank, points)
                self._owner.pass_on(lines, points)
            case m.Held(passed):
                self._agreement.held(rank, passed)
            case m.Offer():
                self._offer(rank, news)
            case m.Uploaded(serial):
                self._commits.uploaded(rank, serial)
            case m.Failed(error):
                if error.kind in ("storage", "bug"):
                    self._commits.drop_uploading(rank)
                self._roster.failed.add(rank)
                self.fail(replace(error, rank=rank, node=self._nodes[rank]))
            case m.Lost(reason):
                self._lose(rank, reason)
            case m.Returned() | m.Stopping() | m.Stopped() | m.Abandoned():
                self._roster.note(rank, news)

    def _offer(self, rank: int, offer: m.Offer) -> None:
        if self._bad_from_step is not None:
            self._commits.left_files = True
            return
        try:
            whole = self._commits.whole
            self._commits.offer(rank, offer)
            if self._commits.whole > whole:
                self._saved_at = time.monotonic()
        except ControllerError as mistake:
            self._commits.drop_all()
            self._bad_from_step = mistake.step if isinstance(mistake, ConflictingUrls) else 2**63
            self.fail(Error("ControllerError", str(mistake), "controller"))

    def _lose(self, rank: int, reason: str) -> None:
        lost_a_save = self._commits.drop_uploading(rank)
        done = rank in self._roster.returned or rank in self._roster.stopped
        self._roster.lose(rank)
        self._agreement.lose(rank)
        if lost_a_save or not done:
            machine = self._slots[rank].machine
            message = f"its worker on {machine.host} (node {machine.id[:8]}) {reason}"
            self.fail(Error("WorkerLost", message, "lost", rank, machine.id))

    def fail(self, error: Error) -> None:
        if self._killing and not self._errors and error.kind in ("collective", "exit", "exception"):
            return  # our own doing
        self._errors.append(error)
        self._failed_at = min(self._failed_at, time.monotonic())
        if error.kind == "collective":  # a peer is probably gone, so less silence will prove it
            for slot in self._slots:
                slot.silence_s = SUSPECT_SILENCE_S

    def _look_for_stop(self) -> None:
        cancel, warned = self._owner.cancel, self._group.cluster.warned
        if warned and (new := (warned.keys() & self._nodes) - self._warned.keys()):
            self._warned |= {node: warned[node] for node in new}
            self._commits.put_first([r for r, n in enumerate(self._nodes) if n in self._warned])
            if not cancel.is_requested():
                names = ", ".join(sorted(node[:8] for node in self._warned))
                self._begin_stop(
                    "preempted", f"notice for node {names} ({warned[min(new)].source})"
                )
        if cancel.reason and not (self._stop and self._stop.outcome == "cancelled"):
            self._begin_stop("cancelled", f"cancelled by {cancel.reason}")

    def _begin_stop(self, outcome: outcomes.StopKind, why: str) -> None:
        first, self._stop = not self._stop, outcomes.Stop(outcome, why, self._commits.whole)
        self._owner.say(f"{why[0].upper()}{why[1:]}: saving, then stopping.")
        if first:
            self._agreement.order_save(stop=True)

    def _order_save_if_due(self) -> None:
        if self._save_due_in_s() <= 0:
            self._saved_at = time.monotonic()
            self._agreement.order_save(stop=False)

    def _save_due_in_s(self) -> float:
        settings = self._job.checkpoint
        untimed = settings.every_steps and not settings.every_s
        busy = self._agreement.is_under_way or not self._is_stored() or self._stop or self._errors
        if untimed or busy or not self._roster.gated:
            return math.inf
        interval_s = settings.every_s or self._interval_s
        return self._saved_at + interval_s - time.monotonic()

    def _tick(self) -> None:
        self._owner.show(self._attempt, self._roster.progress())
        self._owner.save_cost_s = cost_s = self._commits.cost_s or self._owner.save_cost_s
        self._interval_s = self._policies.save_interval_s(self._owner.log.run, now(), cost_s)
        self._check_shards()
        timeout_s = self._job.failure.stall_timeout_s
        watched = self._roster.called or not self._job.is_script
        if timeout_s and watched and self._roster.quiet_s() > timeout_s:
            stacks = self._group.stacks(wake=True)
            running = {r: stack for r, stack in stacks.items() if r not in self._roster.returned}
            self.fail(causes.stall(running, timeout_s, self._nodes))
        elif not self._stop and not self._roster.returned and (size := self._larger_size()):
            self._begin_stop("resized", f"growing from {len(self._slots)} to {size} workers")

    def _check_shards(self) -> None:
        try:
            self._commits.check_shards(self._roster.statuses, self._roster.returned)
        except ControllerError as mistake:
            self.fail(Error("ControllerError", str(mistake), "controller"))

    def _is_over(self) -> bool:
        if self._roster.all_ended():
            return True
        if self._errors:
            kind = causes.cause_first(self._errors)[0].kind
            has_peers = kind in ("exception", "final") and self._job.backend != "none"
            patience_s = CAUSE_S if kind == "collective" else PEERS_S if has_peers else 0
            return time.monotonic() - self._failed_at >= patience_s
        if not self._stop:
            return False
        if self._roster.has_stopped(self._commits.has_stop_save):
            return True
        if not self._roster.gated and (
            self._commits.whole > self._stop.saves_before
            or (self._job.is_script and not self._roster.called)
            or self._owner.cancel.older_than(UNGATED_CANCEL_S)
        ):
            return True  # it cannot be asked to save, so this is the best moment there will be
        overdue = any(time.time() > notice.deadline for notice in self._warned.values())
        return overdue or self._owner.cancel.older_than(STEP_GRACE_S)

    def _is_stored(self) -> bool:
        return self._commits.is_idle and not self._ledger.pending

    def _all(self, ranks: set[int]) -> Callable[[], bool]:
        return lambda: len(ranks) == len(self._slots)

    def _wait(self, what: str, done: Callable[[], bool], timeout_s: float) -> None:
        began = time.monotonic()
        while not done() and (waited_s := time.monotonic() - began) < timeout_s:
            if self._owner.cancel.older_than(UPLOAD_GRACE_S) and (
                waited_s > 1 or timeout_s > STOP_S
            ):
                break
            if waited_s > 1:
                self._owner.wait_for(what)
            self._listen(TICK_S)
        self._owner.wait_for(None)

    def _give_up_on_all_but(self, ranks: set[int], reason: str) -> None:
        for rank, slot in enumerate(self._slots):
            if rank not in ranks:
                slot.lost = reason
                slot.kill()
                self._commits.drop_uploading(rank)
                self._roster.lose(rank)

    def _tidy_storage(self) -> None:
        log = self._owner.log
        if self._bad_from_step is not None:  # one rank's URL was committed before another's came
            ours = (c for c in log.run.checkpoints if c.attempt == self._attempt)
            checkpoints.retire(log, [c.index for c in ours if c.step >= self._bad_from_step])
        if self._commits.left_files:
            checkpoints.sweep(log)

    def _outcome(self) -> Outcome:
        cause = causes.cause_first(self._errors)[0] if self._errors else None
        finished = len(self._roster.returned) == len(self._slots)
        warned = (self._warned.keys() | self._group.cluster.warned.keys()) & set(self._nodes)
        return outcomes.outcome(
            cause, self._stop, finished and not self._commits.left_files, warned
        )

    def _record(self) -> AttemptEnded:
        outcome, progress = self._outcome(), self._roster.progress()
        cause, *consequences = [*causes.cause_first(self._errors), None]
        note = None
        if outcome in ("cancelled", "preempted", "resized"):
            kept = self._owner.log.run.checkpoints
            saved = kept[-1].step if kept else 0
            reached = max((pace.last_step for pace in self._roster.paces()), default=saved)
            note = outcomes.stop_note(self._stop, saved, reached)
        return AttemptEnded(
            outcome=outcome,
            error=cause,
            consequences=tuple(filter(None, consequences)),
            note=note,
            progress=progress,
        )

    def _tell_all(self, command: m.Command) -> None:
        for slot in self._slots:
            slot.tell(command)
