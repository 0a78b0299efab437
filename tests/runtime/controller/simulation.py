"""Drives the real machines of attempts, workers' saves and evaluations in a made-up world.

Each seed draws a program and a few faults, each of which strikes in some state. Messages
are late, cross one another, and are lost with their worker. `promises.py` is checked throughout.

    python -m tests.runtime.controller.simulation FIRST_SEED COUNT
"""

import heapq
import itertools
import sys
from collections import Counter
from functools import cache
from random import Random

from relight import bounds
from relight.errors import ClusterLost, Error, StartFailed
from relight.flows.policies import saving
from relight.job.model import Job
from relight.run.attempt import Attempt
from relight.run.model import Run, now
from relight.runtime.controller import events as e
from relight.runtime.controller.cancel import Cancelled
from relight.runtime.controller.checkpointing.pending import PendingSaves
from relight.runtime.controller.checkpointing.save_timer import SaveTimer
from relight.runtime.controller.states import AttemptMachine, Ended
from relight.runtime.protocol import messages as m
from tests.runtime.controller.made_up_copies import COPY_FAULTS, Network
from tests.runtime.controller.made_up_evaluation import Evaluation
from tests.runtime.controller.made_up_sharing import Sharing
from tests.runtime.controller.made_up_worker import Program, Worker
from tests.runtime.controller.promises import Promises, state_of

FAULTS = (
    *("kill", "raise", "hang", "lose_worker", "partition", "fail_upload", "slow_storage"),
    *("notice", "cancel", "lose_cluster", "grow", "fail_callback"),
)
STATES = ("Starting", "Running", "Stopping", "Failing", "Rescuing", "Draining", "Storing")
RETRIED = "failed", "preempted", "resized"
RUN = Run(run_id="simulated", term=0)
STALL_S = 12
START_S = 20
COPIES = 0, 0, 1, 1, 2
"""`checkpoint.peer_copies`, for one seed after the other."""


@cache
def job_with(every_s, is_script, is_local, copies):
    return Job(
        entrypoint="train.py" if is_script else "train.py:train",
        cluster="local" if is_local else "auto",
        checkpoint={"every_s": every_s, "peer_copies": copies},
        failure={"stall_timeout_s": STALL_S, "start_timeout_s": START_S},
    )


class EagerSnapshots:
    """The real save policy, except that a snapshot is due at nearly every step."""

    interval_s = staticmethod(saving.interval_s)
    carried_over_s = staticmethod(saving.carried_over_s)

    def snapshot_interval_s(self, *_):
        return 0.1


class World:
    """All that the controller's loop, the cluster and storage are to the attempt's state."""

    def __init__(self, seed, faults=None, program=None, size=None):
        """`faults` holds (state, seconds after it is entered, fault)."""
        self.chance = chance = Random(seed)
        self.seed, self.now, self.size = seed, 0.0, size or chance.randint(1, 3)
        self.program = program or Program.drawn(chance)
        self.size += self.program.shards - 1
        self.latency_s = chance.choice((0.01, 0.01, 0.1, 0.4))
        self.storage_s = chance.choice((0.05, 0.5, 2))
        if self.program.saves_every_step:
            self.storage_s *= 3
        self.hash_s = chance.choice((0.01, 0.01, 0.6))
        copies = COPIES[seed % len(COPIES)] if faults is None else 0
        drawn = chance.choice((None, 1)), chance.random() < 0.2, chance.random() < 0.3
        self.job, self.network, self.spares = job_with(*drawn, copies), Network(self, copies), []
        if copies and not self.program.saves_every_step and self.network.chance.random() < 0.3:
            # Few of the drawn programs last until a snapshot has been secured.
            self.program = self.program._replace(steps=7, step_s=0.8, saves="State")
        self.run_so_far, self.records = RUN, []
        policy = EagerSnapshots() if faults is None and chance.random() < 0.7 else saving
        self.pending, self._timer = PendingSaves(), SaveTimer(self.job.checkpoint, policy)
        self.workers, self.everyone, self.files, self.commits = [], [], {}, []
        self.cancel = self.cluster_down = self.larger_size = self.refusal = None
        self.notices, self.struck, self.said, self.voided = [], [], [], set()
        self.promises, self.sharing = Promises(self), Sharing(self)
        self._agenda, self._order, self._unhandled = [], itertools.count(), []
        self._faults = list(self._drawn_faults() if faults is None else faults)
        self._draws_faults = faults is None
        self._may_retry = self._draws_faults and chance.random() < 0.6
        self._state = None
        self._ready_at = 0
        self._is_training_over = False
        self.evaluation = Evaluation(self)

    def run(self):
        """One attempt, perhaps a second, and then the saves that they have left."""
        self._attempt()
        self.first_workers = self.workers
        if self._may_retry and self.records and self.records[0].outcome in RETRIED:
            self._faults += self._drawn_faults()
            self._attempt()
        if not self.pending.is_idle:
            if self._draws_faults:  # or few would strike in so rare a state
                self._faults.append(
                    ("Storing", self.chance.random() / 10, self.chance.choice(FAULTS))
                )
            self.attempt.handle(e.RunEnding(), self.now)
            self._run_until(lambda: self.pending.is_idle)
        self.promises.check_end()
        self._is_training_over = True
        self.evaluation.finish()
        return self

    @property
    def saved_step(self):
        """The step that the next attempt would go on from."""
        newest = self.pending.newest or (self.commits[-1] if self.commits else None)
        return newest.step if newest else 0

    def _attempt(self):
        self.attempt = AttemptMachine(self.job, self.run_so_far, self.pending, self._timer)
        self.promises.begin_attempt()
        try:
            self._run_until(lambda: isinstance(self.attempt.state, Ended))
            self.records.append(self.attempt.state.record)
        except (StartFailed, ClusterLost, Cancelled) as refusal:
            self.refusal = refusal
        self.promises.check_attempt()

    def _run_until(self, is_done):
        while not is_done():
            self._plan_faults()
            wake_at = max(self.attempt.wake_at, self.now) + self.chance.random() * self.latency_s
            if self._agenda and self._agenda[0][0] <= wake_at:
                self._do_next()
            else:
                self.now = wake_at
                self.deliver()

    def run_agenda_until(self, is_done):
        """Let time pass once training is over."""
        while not is_done():
            self._do_next()

    def _do_next(self):
        self.now, _, action, arguments = heapq.heappop(self._agenda)
        action(*arguments)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, arguments))

    def deliver(self, *events):
        """One turn of the controller's loop."""
        if self._is_training_over:
            return
        events = self.cancel, *events, *self.notices, self.cluster_down, e.Tick()
        self._unhandled += filter(None, events)
        while self._unhandled:
            pending = [self._unhandled.pop(0)]
            while pending:
                for command in self.attempt.handle(pending.pop(0), self.now):
                    self.promises.check_command(command)
                    if answer := self._carry_out(command):
                        pending.append(answer)
                self.promises.check_state()

    def _carry_out(self, command):
        chance = self.chance
        match command:
            case e.Send(message, rank):
                for worker in self.workers if rank is None else [self.workers[rank]]:
                    worker.tell(message)
            case e.Tell(worker_id, message):
                next(worker for worker in self.everyone if worker.id == worker_id).tell(message)
            case e.Connect():
                if is_anew := bool(self.cluster_down or not self.workers):
                    self._release(but=())
                    self.cluster_down, self._ready_at = None, self.now + chance.random()
                    nodes = (f"node-{r // self.network.ranks_a_node}" for r in range(self.size))
                    self.workers, self.spares = (
                        [self._start(*each) for each in enumerate(nodes)],
                        [],
                    )
                    if self.network.has_spare:
                        self.add_spare()
                return e.Connected(is_anew)
            case e.Place(keep):
                if self.now < self._ready_at:
                    return e.Unplaced("workers to start", lacks_room=False)
                self.workers = [self._placed(worker) for worker in self.workers]
                ids, nodes = [w.id for w in self.workers], [w.node for w in self.workers]
                self._release(but={*ids, *keep, *(spare.id for spare in self.spares)})
                return e.Placed(ids, nodes, nodes)
            case e.SplitDatasets():
                if chance.random() < 0.7:
                    return e.DatasetsSplit()
                self.after(chance.random(), self._split, self.workers)
            case e.Launch(rendezvous):
                return self._launch(rendezvous)
            case e.Grow() if self.larger_size:
                return e.Grown(self.larger_size)
            case e.DumpStacks(is_stall):
                return e.Stacks({w.rank: w.stack() for w in self.workers}, is_stall)
            case e.SuspectWorkers():
                for worker in self.workers:
                    worker.silence_s = bounds.SUSPECT_SILENCE_S
            case e.KillWorker(rank):
                self.workers[rank].die()
                self.workers[rank].is_lost = True
            case e.ProbeCluster():
                return self.cluster_down
            case e.WriteCommit(commit, _, lenders):
                self.after(chance.random() * min(self.storage_s, 5), self._written, commit, lenders)
            case e.CleanUp(_, delete_all_but):
                if delete_all_but is not None:
                    kept = {commit.folder for commit in self.commits} | delete_all_but
                    self.files = {k: v for k, v in self.files.items() if k in kept}
                    self.sharing.clean_up(delete_all_but)
                return e.CleanedUp(self.commits[-1].step if self.commits else 0)
            case e.Say(text) | e.Warn(text):
                self.said.append(text)
        return None

    def _placed(self, worker):
        """A retry leaves out warned nodes, and now and then some other worker."""
        is_warned = any(notice.node == worker.node for notice in self.notices)
        moves = self.records and (is_warned or self.chance.random() < 0.1)
        if not (worker.is_lost or moves):
            return worker
        if spare := next((spare for spare in self.spares if not spare.is_lost), None):
            self.spares.remove(spare)
            spare.rank = worker.rank
            return spare
        return self._start(worker.rank, f"new-{len(self.everyone)}" if moves else worker.node)

    def _start(self, rank, node):
        return self.network.announce(Worker(self, rank, node))

    def add_spare(self):
        self.spares.append(self._start(None, f"spare-{len(self.everyone)}"))

    def _release(self, but):
        for worker in self.everyone:
            if worker.id not in but and not worker.is_lost:
                worker.die()
                worker.is_lost = True
                if self.network.wanted:
                    self.after(0, self.deliver, e.WorkerNews(worker.id, [m.Lost("was released")]))

    def _launch(self, rendezvous):
        number, step, self.larger_size = self.attempt.number, self.saved_step, None
        for rank, worker in enumerate(self.workers):
            worker.assign(rank, number, step)
            if rendezvous:
                worker.tell(("launch", self.pending.newest))
        started = Attempt(
            number=number, workers=self.size, from_step=step, job_version=1, started_at=now()
        )
        attempts = *self.run_so_far.attempts, started
        changes = {"attempts": attempts, "checkpoints": tuple(self.commits)}
        self.run_so_far = self.run_so_far.model_copy(update=changes)
        return e.Launched(self.run_so_far)

    def _split(self, workers):
        if workers is self.workers:
            self.deliver(e.DatasetsSplit())

    def _written(self, commit, lenders):
        self.sharing.commit(commit, lenders)
        self.commits.append(commit)
        self.promises.writing = None
        self.evaluation.committed(commit)
        self.deliver(e.CommitWritten())

    def _drawn_faults(self):
        chance, program = self.chance, self.program
        count = chance.choice((0, 1, 1, 1, 2, 2, 3, 5))
        yield from (of_copies := list(self.network.drawn_faults()))
        if of_copies and chance.random() < 0.5:
            return  # The strictest promises hold only where one node is lost, and no more happens.
        if count and chance.random() < 0.5:
            # A crash in mid-training leads to a rescue, and a stop among many saves to a hurry.
            faults = ("notice", "cancel") if program.saves_every_step else ("kill", "raise")
            at_s = program.steps * program.step_s * chance.uniform(0.4, 1)
            count -= 1
            yield "Running", at_s, chance.choice(faults)
        for _ in range(count):
            state = chance.choice(STATES) if chance.random() < 0.6 else "Running"
            yield state, chance.random() * (3 if state == "Running" else 0.3), chance.choice(FAULTS)
        yield "Storing", chance.random() * 0.3, chance.choice(FAULTS)  # which few schedules reach

    def _plan_faults(self):
        if (state := state_of(self.attempt).__name__) != self._state:
            self._state = state
            for _, delay_s, fault in (each for each in self._faults if each[0] == state):
                self.after(delay_s, self._strike, fault)
            self._faults = [each for each in self._faults if each[0] != state]

    def _strike(self, fault):
        chance = self.chance
        worker = chance.choice(self.workers) if self.workers else Worker(self, 0, "node-0")
        self.evaluation.strike(fault)
        if self._is_training_over:
            return
        self.struck.append((self._state, fault, worker.rank))
        match fault:
            case "kill":
                worker.fail(Error("TrainerKilled", "killed by SIGKILL", "exit"))
            case "raise":
                worker.fail(Error("ValueError", "the user's own"))
            case "hang":
                worker.is_hung = True
            case "lose_worker":
                worker.die(noticed_after_s=chance.random())
            case "partition":
                worker.cut_off()
            case "fail_upload":
                worker.fails_uploads = True
            case "slow_storage":
                self.storage_s = 60
            case "notice":
                within_s = chance.choice((0.5, 30))
                self.notices.append(e.NodeWarned(worker.node, "a cloud", self.now + within_s))
                if self._state != "Starting":  # or the scaler would have left the node out
                    self.after(within_s, self.lose_node, worker.node)
            case "cancel":
                is_second_ctrl_c = self.cancel and self.now - self.cancel.at > 1
                at = self.now - bounds.CANCEL_UPLOAD_S if is_second_ctrl_c else self.now
                if not self.cancel or at < self.cancel.at:
                    self.cancel = e.CancelRequested("Ctrl-C", at)
            case "lose_cluster":
                self.cluster_down = e.ClusterDown("Ray's head has died")
                for each in self.everyone:
                    self.after(chance.choice((0, 60)), each.die, chance.random())
            case "grow":
                self.larger_size = self.size + 1
            case "fail_callback":
                self.deliver(e.CallbackFailed(Error("ControllerError", "it raised", "controller")))
            case _ if fault in COPY_FAULTS:
                self.network.strike(fault, worker)

    def lose_node(self, node):
        for worker in self.everyone:
            if worker.node == node:
                worker.die(noticed_after_s=self.chance.random())


def simulate(seeds):
    """How often each fault struck in each state, and how often each outcome came."""
    seen = Counter()
    for seed in seeds:
        try:
            world = World(seed).run()
        except Exception as error:
            error.add_note(
                f"Repeat it with: python -m tests.runtime.controller.simulation {seed} 1"
            )
            raise
        seen.update((state, fault) for state, fault, _ in world.struck)
        seen.update(record.outcome for record in world.records)
        seen.update([type(world.refusal).__name__] if world.refusal else [])
        seen.update(f"rescued from {c.rescued_from}" for c in world.commits if c.rescued_from)
        seen.update([*world.promises.seen, *world.sharing.seen, *world.evaluation.seen()])
        seen.update(world.network.seen)
        seen["commits"] += len(world.commits)
        seen["handed over"] += len(world.records) > 1 and world.records[0].pending_step is not None
    return seen


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    counts = simulate(range(first, first + count))
    print(f"Seeds {first} to {first + count - 1} kept every promise.")
    print({outcome: times for outcome, times in counts.items() if isinstance(outcome, str)})
