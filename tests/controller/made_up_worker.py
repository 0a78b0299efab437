"""A worker and its trainer as the controller hears them, for the simulation."""

import itertools
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from relight.schema import bounds
from relight.schema.attempt import Pace
from relight.schema.errors import Error
from relight.schema.run import File
from relight.tasks.controller import events as e
from relight.tasks.protocol import messages as m
from relight.training.session import Recovery

IN_COLLECTIVE = 'Thread:\n  File "/torch/distributed/distributed_c10d.py", line 1 in all_reduce'
IN_USERS_CODE = 'Thread:\n  File "train.py", line 1 in train'


class Program(NamedTuple):
    steps: int
    step_s: float
    saves: str
    """`State`: every rank, when asked. `own`: rank 0, at every other step. Or `never`."""
    notices_dead_peers: bool
    """As gloo does. With NCCL the survivors hang."""
    is_sharded: bool = False

    @classmethod
    def drawn(cls, chance):
        saves = chance.choice(("State", "State", "State", "own", "never"))
        steps, step_s = chance.randint(2, 6), chance.choice((0.4, 0.8))
        return cls(steps, step_s, saves, chance.random() < 0.7, chance.random() < 0.3)


class Worker:
    """Each direction of its connection keeps its order, and has a delay of its own."""

    def __init__(self, world, rank, node):
        self.world, self.node, self.id = world, node, f"worker-{len(world.everyone)}"
        world.everyone.append(self)
        self.is_alive, self.is_lost, self.is_cut_off = True, False, False
        self.fails_uploads = False
        self.uploads, self._serials = set(), itertools.count()
        self._up_at = self._down_at = self._said_at = self._called_at = 0
        self.assign(rank, attempt=0, from_step=0)

    def assign(self, rank, attempt, from_step):
        self.rank, self._attempt, self.silence_s = rank, attempt, bounds.SILENCE_S
        self.trainer = "none"
        """Then `running`, and then `parked`, `returned`, `failed` or `killed`."""
        self.begun = self.reduced = self.step = self._from_step = from_step
        self.passed = None
        self.offered, self.snapshots = [], []
        self.is_hung = self.is_known_to_save = False
        self._is_held = self._is_frozen = self._is_stopping = self._has_called = False
        self._orders, self._blocked, self._uploads_next = [], None, True

    # The connection

    def tell(self, command):
        world = self.world
        self._down_at = max(self._down_at, world.now + world.chance.random() * world.latency_s)
        world.after(self._down_at - world.now + 1e-9, self._receive, command)
        self._down_at += 2e-9

    def say(self, *news):
        world = self.world
        self._said_at = world.now
        self._up_at = max(self._up_at, world.now + world.chance.random() * world.latency_s) + 2e-9
        status = [] if self.trainer == "none" else [self._status()]
        world.after(self._up_at - world.now, self._arrive, [*status, *news])

    def die(self, noticed_after_s=None):
        self.is_alive, self.uploads = False, set()
        self._end("killed")
        if noticed_after_s is not None:
            self.world.after(noticed_after_s, self._report_lost, "died")

    def cut_off(self, silent_s=0):
        self.is_cut_off, self.uploads = True, set()
        if silent_s >= self.silence_s:
            self.die(noticed_after_s=0)
        else:
            self.world.after(1, self.cut_off, silent_s + 1)

    def _arrive(self, news):
        if self.is_alive and not self.is_cut_off and not self.is_lost:
            self.is_known_to_save |= bool(
                self.trainer != "none" and getattr(news[0], "uses_barrier", 0)
            )
            self.world.deliver(e.WorkerNews(self.id, news))

    def _report_lost(self, reason):
        if not self.is_lost:
            self.is_lost = True
            self.world.deliver(e.WorkerNews(self.id, [m.Lost(reason)]))

    def _receive(self, command):
        if not self.is_alive or self.is_cut_off:
            return
        world = self.world
        match command:
            case m.Listen(serial):
                self.say(m.Listening(self.node, 1, serial))
            case ("launch", pending):
                self.trainer, self._called_at, self._has_called = "running", world.now, True
                self._restoring = pending
                if pending and world.chance.random() < 0.3:  # no peer can be reached
                    self._blocked = "restore"
                else:
                    self._go_on()
                self._beat(self._attempt)
            case m.UploadEnded():
                self._unblock("restore", self._restore_from_storage)
            case m.Hold() if self.trainer != "none":
                self._is_held = True
                self.say(m.Held(self.passed))
            case m.Release():
                world.promises.check_release(self, command)
                self._orders.append(command)
                self._is_held = False
                self._unblock("barrier", self._at_barrier)
            case m.Gathered():
                self._unblock("gather", self._offer)
            case m.Freeze() if self.trainer != "none":
                self._is_frozen, step = (
                    True,
                    None if self.trainer in ("killed", "returned") else self.step,
                )
                records = dict.fromkeys((self.step - 1, self.step), b"record")
                is_whole = step != self._from_step and not world.program.is_sharded
                self.say(
                    m.Frozen(records, step if is_whole else None, None, frozenset(self.snapshots))
                )
            case m.OfferSnapshot(step):
                part = self._part(
                    step, is_sharded=True, files=_files(self.rank), rescued_from="memory"
                )
                self.say(part if step in self.snapshots else m.NotRescued("its snapshot is gone"))
            case m.Rescue(records):
                world.after(world.chance.random(), self._rescue, self._attempt, all(records))
            case m.Upload():
                self.uploads.add(command.serial)
                world.after(world.chance.random() * world.storage_s, self._uploaded, command)
            case m.Abandon():
                self.uploads.clear()
                self.say(m.Abandoned())
            case m.StoreOutputs():
                world.after(world.chance.random() * world.storage_s, self.say, m.OutputsStored())
            case m.Stop():
                self._end("killed")
                self.trainer = "killed" if self.trainer == "failed" else self.trainer
                is_stuck = self.is_hung and world.chance.random() < 0.1  # in the kernel
                if not is_stuck:
                    self.say(m.Stopped())

    def _beat(self, attempt):
        if self.is_alive and self.trainer == "running" and attempt == self._attempt:
            if self.world.now - self._said_at >= bounds.WORKER_HEARTBEAT_S:
                self.say()
            self.world.after(bounds.WORKER_HEARTBEAT_S, self._beat, attempt)

    def _status(self):
        return m.Status(
            attempt=self._attempt,
            pace=_pace(self.step) if self.step > self._from_step else None,
            quiet_s=0 if self._blocked == "restore" else self.world.now - self._called_at,
            called=self._has_called,
            uses_barrier=self.passed is not None,
            recovery=Recovery.MEMORY if self.world.program.saves == "State" else Recovery.STORAGE,
            begun_step=self.begun if self.world.program.saves == "State" else 0,
            sharded_step=self.offered[-1] if self.offered else -1,
        )

    def _uploaded(self, order):
        if order.serial in self.uploads:
            self.uploads.remove(order.serial)
            if self.fails_uploads:
                self.say(m.Failed(Error("StorageError", "denied", "storage")))
            else:
                self.world.files.setdefault(order.folder, set()).update(order.names)
                self.say(m.Uploaded(order.serial))

    # The trainer

    def fail(self, error):
        if self.trainer == "running":
            self._end("killed" if error.kind == "exit" else "failed")
            self.say(m.Failed(error))

    def stack(self):
        return m.Stack(IN_COLLECTIVE if self._blocked == "collective" else IN_USERS_CODE, False)

    def _end(self, how):
        if self.trainer in ("running", "parked"):
            self.trainer = how
            for peer in self.world.workers:
                peer._unblock("collective", peer._all_reduce)

    def _begin_step(self):
        self.begun += 1
        step_s = self.world.program.step_s * (0.8 + 0.4 * self.world.chance.random())
        self.world.after(step_s, self._computed, self._attempt)

    def _restore_from_storage(self):
        if self.world.files.get(self._restoring.folder) == self._restoring.files.keys():
            self._called_at = self.world.now
            self._go_on()
        else:
            self.fail(Error("CheckpointDamaged", "model is missing", "damage"))

    def _computed(self, attempt):
        if self.trainer == "running" and attempt == self._attempt and not self.is_hung:
            self._blocked = "collective"
            self.reduced = self.begun
            for peer in self.world.workers:
                peer._unblock("collective", peer._all_reduce)

    def _all_reduce(self):
        world, program = self.world, self.world.program
        if missing := [peer for peer in world.workers if peer.reduced < self.begun]:
            self._blocked = "collective"
            if program.notices_dead_peers and any(
                p.trainer in ("failed", "killed") for p in missing
            ):
                self.fail(Error("RuntimeError", "Connection closed by peer", "collective"))
            return
        if self._is_frozen:
            return
        self.step, self._called_at = self.begun, world.now
        if program.saves == "State":
            self._at_barrier()
        elif program.saves == "own" and self.rank == 0 and self.step % 2 == 0:
            self._offer()
        else:
            self._go_on()

    def _at_barrier(self):
        if self._is_held:
            self._blocked = "barrier"
            return
        is_first, self.passed = self.passed is None, self.step
        due = [order for order in self._orders if order.step <= self.step]
        self._orders = [order for order in self._orders if order.step > self.step]
        self._is_stopping = any(order.stop for order in due)
        if self._is_stopping or is_first:
            self.say(*[m.Stopping(parked=False)] * self._is_stopping)
        is_last = self.step == self.world.program.steps
        self._uploads_next = is_last or any(order.upload for order in due)
        if due or is_last:
            self._blocked = "gather"
            self.say(m.Gathering(self.step, b""))
        else:
            self._go_on()

    def _offer(self):
        if not self._uploads_next:
            self.snapshots = [*self.snapshots[-1:], self.step]
            self.say(m.Snapshotted(0.01))
            self._go_on()
            return
        self.offered.append(step := self.step)
        is_sharded, files = self.world.program.saves == "State", _files(self.rank)
        self.say(self._part(step, is_sharded, files))
        if self._is_stopping:
            self.trainer = "parked"
            self.say(m.Stopping(parked=True))
        else:
            self._go_on()

    def _part(self, step, is_sharded, files, rescued_from=None):
        for_stop = self._is_stopping and not rescued_from
        serial = next(self._serials)
        return m.Offer(serial, step, 0, is_sharded, None, files, {}, 0.01, for_stop, rescued_from)

    def _rescue(self, attempt, has_every_record):
        if attempt != self._attempt:
            return
        if self.trainer == "killed" or not has_every_record:
            self.say(m.NotRescued("it has died, or a record is missing"))
            return
        files = tuple({file for peer in self.world.workers for file in _files(peer.rank)})
        self.say(self._part(self.step, False, files, "peer"))

    def _go_on(self):
        if self.step < self.world.program.steps:
            self._begin_step()
        else:
            self.trainer = "returned"
            self.say(m.Returned())

    def _unblock(self, reason, then):
        if self._blocked == reason and self.trainer == "running":
            self._blocked = None
            then()


@cache
def _files(rank):
    return tuple(File(name=name, size_bytes=1, hash="0") for name in ("model", f"ranks/{rank}"))


@cache
def _pace(step):
    at = datetime.fromtimestamp(0, UTC)
    return Pace(first_step=1, first_at=at, last_step=step, last_at=at) if step else None
