"""The real supervisor, owner and log, driven by stand-in slots.

There is no Ray here, so its cost for each message is left out. The CPU time is the whole
process's, and so includes the stand-ins' making of their messages.
"""

import math
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

from benchmarks.figures import Figure
from benchmarks.sitting import Sitting
from relight.flows.training import POLICIES
from relight.schema.events import Event, Point
from relight.schema.job import Job
from relight.schema.records import AttemptStarted, Claimed
from relight.schema.run import File, OwnerInfo, Pace, now
from relight.storage import lease
from relight.tasks.hearing import Hearing
from relight.tasks.owner import Owner
from relight.tasks.settling import settle
from relight.tasks.supervisor import Supervisor
from relight.tasks.watcher import Watcher
from relight.tasks.worker import messages as m
from relight.tasks.worker.outbox import GATHER_S
from tests.waiting import until

SIZES = 10, 100, 1000
STEP_S = 0.05
STEPS_A_BATCH = round(GATHER_S / STEP_S)
BATCHES_A_SAMPLE = 2
SAVE_EVERY_S = 0.5
"""Long enough for one commit to end before the next begins."""


class StandInSlot:
    """Answers every command at once. Each save has one file from each rank."""

    def __init__(self, rank: int, owner: Owner) -> None:
        self.machine = SimpleNamespace(id=f"node-{rank // 8}", host="stand-in")
        self._rank, self._inbox, self._step, self._first_at = rank, owner.inbox, 0, now()

    def train(self) -> None:
        steps = range(self._step + 1, self._step + STEPS_A_BATCH + 1)
        self._step = steps[-1]
        points = [Point(1, self._rank, time.time(), step, {"loss": 1 / step}) for step in steps]
        self.say(m.Output([], points))

    def tell(self, command: m.Command) -> None:
        match command:
            case m.Hold():
                self.say(m.Held(self._step))
            case m.Release(stop=True):
                self.say(m.Stopping(parked=True))
            case m.Release(step):
                self._step = step
                file = File(name=f"ranks/{self._rank}/shard", size_bytes=1, hash="0" * 32)
                self.say(m.Offer(step, step, 0, True, None, (file,), {}, 0.001, False))
            case m.Upload(serial):
                self.say(m.Uploaded(serial))
            case m.Stop():
                self.say(m.Stopped())

    def say(self, news: m.News) -> None:
        pace = Pace(first_step=1, first_at=self._first_at, last_step=self._step, last_at=now())
        status = m.Status(1, pace, called=True, gated=True, own_step_s=STEP_S)
        self._inbox.put((self, [status, news]))


class StandInGroup(Watcher):
    """Trains at the real pace with a report from every rank at every step, then only saves."""

    def __init__(self, size: int, storage: str) -> None:
        job = Job(entrypoint="train.py:train", workers=size, storage=storage)
        self.owner = Owner(job, "stand-ins", [self])
        self.ranks = [StandInSlot(rank, self.owner) for rank in range(size)]
        self.cluster = SimpleNamespace(warned={})
        self.driver = SimpleNamespace(lost=None)
        self.save_interval_s = math.inf
        self._reports = 0
        self._committed_at: list[float] = []

    def news(self, timeout_s: float) -> Iterator[tuple[StandInSlot, m.News]]:
        slot, batch = self.owner.inbox.get(timeout_s) or (None, [])
        return ((slot, news) for news in batch)

    def event(self, event: Event) -> None:
        self._reports += event.kind == "report"
        if event.kind == "checkpoint":
            self._committed_at.append(time.process_time())

    def drive(self, samples: int) -> tuple[list[float], list[float]]:
        """CPU milliseconds for a step, and for a commit."""
        try:
            steps_ms = [self._step_ms() for _ in range(samples)]
            self.save_interval_s = SAVE_EVERY_S
            until(lambda: len(self._committed_at) > samples + 2, "commits", 60)
            return steps_ms, [1e3 * (b - a) for a, b in pairwise(self._committed_at[: samples + 3])]
        finally:
            self.owner.cancel.request("the benchmark")

    def _step_ms(self) -> float:
        began, steps = time.process_time(), BATCHES_A_SAMPLE * STEPS_A_BATCH
        expected = self._reports + steps * len(self.ranks)
        for _ in range(BATCHES_A_SAMPLE):
            for slot in self.ranks:
                slot.train()
            time.sleep(GATHER_S)
        until(lambda: self._reports == expected, "the supervisor to catch up", 60)
        return 1e3 * (time.process_time() - began) / steps


def measure(size: int, samples: int) -> tuple[list[float], list[float]]:
    with tempfile.TemporaryDirectory() as storage, ThreadPoolExecutor(1) as thread:
        group = StandInGroup(size, storage)
        owner = group.owner
        try:
            owner.open()
            us = OwnerInfo(host="bench", pid=1, flow="train")
            claimed = Claimed(owner=us, job=owner.job.model_dump(mode="json"))
            owner.hold(lease.claim(owner.storage, owner.run_id, lambda run: claimed))
            owner.log.append(AttemptStarted(number=1, workers=size, from_step=0))
            policies = replace(POLICIES, save_interval_s=lambda *_: group.save_interval_s)
            hearing = Hearing(owner, group, None)
            supervisor = Supervisor(owner, group, hearing, policies, lambda: None)
            driving = thread.submit(group.drive, samples)
            outcome, why = supervisor.supervise()
            settle(owner, hearing, lambda: None)
            assert outcome == "cancelled", why
            return driving.result(60)
        finally:
            owner.close()


def supervisor(sitting: Sitting) -> Iterator[Figure]:
    sitting.close()  # this process's connection to Ray would add to its CPU time
    results = {size: measure(size, sitting.repeats) for size in SIZES}
    for index, what in enumerate(("a step", "a commit")):
        samples = {f"{size:,} ranks": results[size][index] for size in reversed(SIZES)}
        figure = Figure(f"Supervisor's CPU time for {what}, with stand-in slots", "ms", samples)
        yield figure.at_most(SIZES[-1] / SIZES[-2], f"{SIZES[-2]:,} ranks")
