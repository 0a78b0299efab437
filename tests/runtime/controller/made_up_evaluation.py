"""Drives the real evaluation machine beside the simulated attempts, and checks its promises.

It scores the checkpoints that those attempts commit, and their faults strike it too. The machine
gets a tick only when something has changed or a deadline has come, which keeps a seed cheap.
"""

import math
from collections import deque
from functools import cache
from random import Random

from relight.errors import Error
from relight.flows.policies import failure
from relight.job.sections import Failure
from relight.run import history
from relight.run.events import Point
from relight.run.model import Run, now
from relight.run.records import Entry, Evaluated
from relight.runtime.controller import evaluation as ev
from relight.runtime.controller import events as e
from relight.runtime.protocol import messages as m

SHARE_OF_SEEDS = 1 / 3
FAULTS = "kill", "hang", "lose_worker", "notice", "lose_cluster", "grow", "cancel"
STALL_S, START_S, LONGEST_S = 12, 20, 600
RUN, AT = Run(run_id="simulated", term=0), now()
BASELINE = ev.Subject(m.Source(-1, {}, "memory://model", None, ()), None)


@cache
def budgets_with(max_failures):
    return Failure(max_failures=max_failures, stall_timeout_s=STALL_S, start_timeout_s=START_S)


class Call:
    """One call of the job's function, as its worker knows it."""

    def __init__(self, subject, number):
        self.subject, self.number = subject, number
        self.is_running, self.has_failed, self.has_unstored_files = True, False, True
        self.is_told_to_stop = False


class Evaluation:
    """Everything that the shell, the worker and the log are to the evaluation's machine."""

    def __init__(self, world):
        self.world, self.machine, self._seen = world, None, []
        self.chance = chance = Random(world.seed + 2**40)  # This differs from any world's seed.
        if chance.random() > SHARE_OF_SEEDS:
            return
        baseline = BASELINE if chance.random() < 0.3 else None
        budgets = budgets_with(chance.choice((None, None, 0, 1)))
        self.machine = ev.EvaluationMachine(budgets, failure, baseline, chance.random)
        self.call_s = chance.choice((0.1, 1, 5))
        self.raises = chance.choice((0, 0, 0, 0.3, 1))
        self.room = chance.choice(("beside", "beside", "beside", "afterwards", "never"))
        self.run, self.pinned, self.call, self.calls = RUN, None, None, 0
        self.ended_call = None
        self.training, self.training_lacks_room, self.is_stopped = "not begun", False, False
        self.ready_at = None
        """When the worker is ready, or None if no worker is held."""
        self.is_cluster_lost = self.is_loss_known = self.has_notice = self.is_frozen = False
        self.failures, self.retry_at, self.scored = 0, 0, set()
        self._generation, self._tick_at = 0, math.inf
        self._turn()

    def committed(self, commit):
        """Add the commit to the log, whose retention keeps only it and what is pinned."""
        if self._is_active():
            commit = commit.model_copy(update={"index": len(self.world.commits)})
            kept = (each for each in self.run.checkpoints if each.index == self.pinned)
            self.run = self.run.model_copy(update={"checkpoints": (*kept, commit)})
            self.training = "under way"
            self._turn()

    def strike(self, fault):
        if not self._is_active():
            return
        if self.call and fault in FAULTS:
            self._seen.append(f"evaluation: {fault} during a call")
        call, has_worker = self.call, self.ready_at is not None
        match fault:
            case "kill" | "raise" if call and call.is_running:
                self._fail(Error("TrainerKilled", "killed by SIGKILL", "exit"))
            case "hang" if call and call.is_running:
                self._generation += 1
                call.has_failed = True
                self.is_frozen |= call.is_told_to_stop or self.chance.random() < 0.5
                self._tell_after(STALL_S + 1, m.Status(call.number, quiet_s=STALL_S + 1))
            case "lose_worker" | "partition" if has_worker:
                self._lose_worker(is_its_own_fault=True)
            case "notice" if has_worker:
                self.has_notice = True
                if self.chance.random() < 0.5:  # The node may go before the machine's next tick.
                    self._lose_worker(is_its_own_fault=False)
            case "lose_cluster" if not self.is_cluster_lost:
                self.is_cluster_lost = True
                self._lose_worker(is_its_own_fault=False)
                self.world.after(3, self._notice_lost_cluster)
            case "grow" if self.training != "over":
                self.training_lacks_room = True
                self.world.after(self.chance.random() * 3, self._find_room)
            case "cancel":
                self.is_stopped = True
        self._turn()

    def finish(self):
        """End training, wait for the machine to end, and check what it has left."""
        if not self.machine:
            return
        world, began_at = self.world, self.world.now
        self.training, self.training_lacks_room = "over", False
        self._turn()
        world.after(LONGEST_S, lambda: None)
        world.run_agenda_until(lambda: not self._is_active() or world.now >= began_at + LONGEST_S)
        assert not self._is_active(), "the evaluation waits for ever"
        error = self.machine.state.error
        assert not self.call and self.pinned is None, "a call outlives the evaluation"
        if error and error.type == "StartFailed":
            assert self.room == "never", "the evaluation gave up on a worker that it could have had"
        elif error:
            assert self.failures, "the evaluation was given up without a failure"
        elif not self.is_stopped:
            assert self.run.evaluation.has_baseline or not self.machine.baseline, "no baseline"
            for last in self.run.checkpoints[-1:]:
                assert last.is_evaluated, "the last checkpoint has no score"
        ending = error.type if error else "stopped" if self.is_stopped else "finished"
        self._seen.append(f"evaluation: ended {ending}")

    def seen(self):
        return self._seen

    def _is_active(self):
        return self.machine and not isinstance(self.machine.state, ev.Ended)

    def _turn(self, *news):
        """Do what the shell's loop does: hand over the news, and tick until the state is steady."""
        for each in news:
            self._handle(each)
        state = None
        while self._is_active() and self.machine.state is not state:
            state, is_connected = self.machine.state, not self.is_loss_known
            facts = self.training_lacks_room, self.is_stopped, is_connected, self.has_notice
            self._handle(ev.Tick(self.run, self.training, *facts))
        if not self._is_active():
            return
        if not self.call:
            assert not self.is_stopped, "the evaluation goes on after a cancel"
            assert self.ready_at is None or not self.training_lacks_room, "training is kept waiting"
        elif self.is_stopped:
            assert isinstance(state, ev.Stopping), "the evaluation goes on after a cancel"
        self._tick_after(getattr(state, "deadline", getattr(state, "until", math.inf)))

    def _tick_after(self, moment):
        if moment < math.inf and not self.world.now < self._tick_at <= moment + 0.01:
            self._tick_at = moment + 0.01
            self.world.after(self._tick_at - self.world.now, self._turn)

    def _handle(self, event):
        events = deque([event])
        while events:
            for command in self.machine.handle(events.popleft(), self.world.now):
                if answer := self._carry_out(command):
                    events.append(answer)

    def _carry_out(self, command):
        call = self.call
        match command:
            case e.Place():
                return self._place()
            case ev.ScoreNext():
                return self._launch()
            case e.Send(m.Stop()) if self.ready_at is not None and not self.is_frozen:
                self._generation, call.is_told_to_stop = self._generation + 1, True
                self._after(self.chance.random(), self._stopped)
            case e.Send(m.StoreOutputs()) if self.ready_at is not None:
                self._after(self.chance.random() * self.call_s, self._outputs_stored)
            case e.KillWorker():
                assert self.is_frozen or self.ready_at is None, "a worker that answers was killed"
                self._drop_worker()
            case e.ProbeCluster():
                self.is_loss_known = self.is_cluster_lost
            case ev.EndCall():
                assert not call.is_running, "a call was ended while its function ran"
                can_store = not (self.is_stopped or self.is_loss_known)
                assert not (call.has_unstored_files and can_store), "the function's files are lost"
                self.ended_call, self.call, self.pinned = call, None, None
            case ev.ReleaseWorker():
                assert not call, "the worker was released during a call"
                self._drop_worker()
            case Evaluated():
                self._append(command)
        return None

    def _place(self):
        assert self.training != "not begun", "the evaluation took resources before training did"
        if self.is_cluster_lost:
            return None
        if self.has_notice:  # The scaler leaves a node that has a notice.
            self.has_notice = False
            self._drop_worker()
        if self.room == "never" or (self.room == "afterwards" and self.training != "over"):
            return e.Unplaced("1 CPU", lacks_room=True)
        if self.ready_at is None:
            self.ready_at = self.world.now + self.chance.random() / 2
        if self.world.now < self.ready_at:
            self._tick_after(self.ready_at)
            return e.Unplaced("1 worker to start", lacks_room=False)
        return e.Placed(["evaluator"], ["node"], ["host"])

    def _launch(self):
        subject = self.machine.next_subject(self.run)
        assert not self.call, "two calls run at once"
        assert self.world.now >= self.retry_at, "a retry came before its back-off was over"
        if self.machine.baseline and not self.run.evaluation.has_baseline:
            assert subject is BASELINE, "a checkpoint was scored before the promoted model"
        else:
            assert subject.commit == self.run.checkpoints[-1], "an older checkpoint was chosen"
        self.calls += 1
        self.call, self.pinned = Call(subject, self.calls), subject.commit_index
        # A status that the worker sent about the last call must not be taken for a stall.
        self._tell_after(0, m.Status(self.calls - 1, quiet_s=STALL_S + 1))
        self._after(self.chance.random() * self.call_s, self._return)
        if self.chance.random() < 0.4:  # Few of the attempts' faults come during a call.
            delay_s = self.chance.random() * self.call_s
            self.world.after(delay_s, self.strike, self.chance.choice(FAULTS))
        return ev.Launched(subject, self.calls)

    def _append(self, record):
        if record.error and record.error.type != "StartFailed":
            assert self.ended_call.has_failed, "a failure was counted that was not the call's own"
            self.failures += 1
            if self.run.evaluation.in_a_row:
                self.retry_at = self.world.now + failure.FIRST_DELAY_S / 2
        elif record.metrics:
            assert record.commit not in self.scored, "a subject was scored twice"
            self.scored.add(record.commit)
            steps = {commit.index: commit.step for commit in self.run.checkpoints}
            assert record.commit in (None, *steps), "a checkpoint was retired while it was scored"
            step, name = steps.get(record.commit, -1), "step" if record.commit else "baseline_step"
            assert record.metrics == {name: step}, "the scores are those of another subject"
            self._seen.append(f"evaluation: scored {name}")
        elif not record.error:
            self.retry_at = 0  # The promoted model is given up, and checkpoints start afresh.
        self.run = history.apply(self.run, Entry(term=0, nonce="", at=AT, record=record))

    def _after(self, seconds, action, *arguments):
        """Have the worker do this later, unless what it is doing has been cut short by then."""
        generation = self._generation
        self.world.after(seconds, lambda: generation == self._generation and action(*arguments))

    def _tell_after(self, seconds, *news):
        self._after(seconds, self._turn, *news)

    def _return(self):
        if self.chance.random() < self.raises:
            self._fail(Error("ValueError", "the user's own"))
        else:
            point = Point(0, 0, 0, 0, {"step": self.call.subject.source.step})
            self._turn(m.Output([], [point]), m.Returned())

    def _fail(self, error):
        if isinstance(self.machine.state, ev.Scoring) and self.ready_at is not None:
            self._generation += 1
            self.call.has_failed = True
            self._tell_after(0.01, m.Failed(error))

    def _stopped(self):
        self.call.is_running = False
        self._turn(m.Stopped())

    def _outputs_stored(self):
        if self.call:
            self.call.has_unstored_files = False
            self._turn(m.OutputsStored())

    def _lose_worker(self, *, is_its_own_fault):
        if self.ready_at is None:
            return
        self._drop_worker()
        if self.call:
            self.call.has_failed |= is_its_own_fault
            if self.has_notice:
                self._handle(m.Lost("died"))
            else:
                self._tell_after(self.chance.random(), m.Lost("died"))

    def _drop_worker(self):
        self._generation += self.ready_at is not None
        self.ready_at, self.is_frozen = None, False
        if self.call:
            self.call.is_running = self.call.has_unstored_files = False

    def _notice_lost_cluster(self):
        self.is_loss_known = True
        self._turn()
        self.world.after(1, self._reconnect)

    def _reconnect(self):
        self.is_cluster_lost = self.is_loss_known = False
        self._turn()

    def _find_room(self):
        self.training_lacks_room = False
        self._turn()
