"""Carries out the commands of the evaluation's machine, with Ray and the run's log.

`controller/evaluation.py` makes every decision. This module holds the one worker on which the job's
`evaluate` function runs. That worker has resources of its own, so no trainer waits for it.
"""

import itertools
import queue
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Literal

from relight import bounds
from relight.errors import ClusterLost, Error, StartFailed
from relight.job.model import Job
from relight.run.events import Line, Point
from relight.run.records import Evaluated
from relight.runtime.cluster.connection import Driver
from relight.runtime.cluster.group.scaler import Scaler
from relight.runtime.cluster.group.worker_group import WorkerGroup
from relight.runtime.cluster.group.worker_handle import WorkerHandle
from relight.runtime.cluster.ray_cluster import RayCluster
from relight.runtime.controller import evaluation
from relight.runtime.controller import events as e
from relight.runtime.controller.cancel import Cancel
from relight.runtime.controller.launch import VISIBLE_DEVICES, RankPlace, contexts
from relight.runtime.controller.loop import Inbox
from relight.runtime.controller.policies import ScalingPolicy
from relight.runtime.controller.reporter import Reporter
from relight.runtime.protocol import messages as m
from relight.storage.journal import NO_RANK
from relight.storage.runlog.log import Log


class Evaluator:
    """Runs the evaluation's machine. `run` needs a thread of its own, beside the controller's.

    It shares the run's connection to Ray, and switches over when the controller makes a new one.
    """

    _group: WorkerGroup
    _scaler: Scaler

    def __init__(
        self,
        machine: evaluation.EvaluationMachine,
        job: Job,
        code: m.CodeBundle,
        log: Log,
        scaling: ScalingPolicy,
        cluster: RayCluster,
        reporter: Reporter,
        cancel: Cancel,
    ) -> None:
        self._machine, self._job, self._code, self._log = machine, job.for_evaluation(), code, log
        self._scaling, self._cluster = scaling, cluster
        self._reporter, self._cancel = reporter, cancel
        self._inbox, self._held, self._numbers = Inbox(), ExitStack(), itertools.count(1)
        self._driver: Driver | None = None
        self._worker: WorkerHandle | None = None
        """The worker of the current call, or of the last one."""
        self._lacks_room = self._is_training_over = self._is_stopped = False

    def run(self) -> Error | None:
        """Score checkpoints until the machine ends. Returns the error, if it gave up."""
        try:
            while not isinstance(state := self._machine.state, evaluation.Ended):
                self._handle(self._tick())
                for event in self._news() if self._machine.state is state else ():
                    self._handle(event)
            return state.error
        finally:
            self._log.pinned = set()
            self._release()

    def end_training(self) -> None:
        self._is_training_over = True
        self._inbox.put(None)

    def stop(self) -> None:
        self._is_stopped = True
        self._inbox.put(None)

    def serve_cluster(self, *, keeps_workers: bool) -> None:
        """Keep the cluster usable after the last attempt. Only the controller's thread may call it.

        With `keeps_workers`, the trainers' workers are released only if their resources are needed.
        """
        cluster = self._cluster
        # With nothing left to score, a cluster that is lost by now must not fail a finished run.
        if self._machine.next_subject(self._log.run):
            if cluster.driver and cluster.driver.lost:
                cluster.carry_out(e.Connect())
            self._reporter.wait_for("the last checkpoint to be scored")
            if not keeps_workers or cluster.lacks_room or self._lacks_room:
                cluster.make_room()

    def _tick(self) -> evaluation.Tick:
        # Read this before the log. If training is over, the log then has its last commit.
        training: Literal["not begun", "under way", "over"] = "over"
        if not self._is_training_over:
            training = "under way" if self._reporter.pulse.attempt else "not begun"
        return evaluation.Tick(
            self._log.run,
            training,
            training_lacks_room=self._cluster.lacks_room,
            is_stopped=self._is_stopped or self._cancel.is_requested(),
            is_connected=bool(self._driver and not self._driver.lost),
            has_notice=bool(self._worker and self._worker.node.id in self._group.monitor.warned),
        )

    def _news(self) -> Iterator[evaluation.Event]:
        """Wait for up to a tick, and yield the news that the worker has sent."""
        item = None
        with suppress(queue.Empty):
            item = self._inbox.get(timeout=bounds.TICK_S)
        for event in self._group.receive(*item) if item and self._driver else ():
            if isinstance(event, e.NewWorkerFailed):
                yield StartFailed(f"A worker cannot start {event.error.message}")
            if isinstance(event, e.WorkerNews) and self._worker and event.worker == self._worker.id:
                yield from event.news

    def _handle(self, event: evaluation.Event) -> None:
        events = deque([event])
        while events:
            for command in self._machine.handle(events.popleft(), time.monotonic()):
                if answer := self._carry_out(command):
                    events.append(answer)

    def _carry_out(self, command: evaluation.Command) -> evaluation.Event | None:
        match command:
            case e.Place():
                return self._place()
            case evaluation.ScoreNext():
                return self._score_next()
            case e.Send(message) if self._worker:
                self._worker.tell(message)
            case e.KillWorker(_, reason) if self._worker:
                self._worker.kill(reason)
            case e.ProbeCluster() if self._driver:
                self._driver.probe()
            case evaluation.EndCall():
                self._log.pinned, self._group.is_training = set(), False
                self._group.assign([])
            case evaluation.ReleaseWorker():
                self._release()
            case Evaluated():
                self._log.append(command)
            case evaluation.ShowScores(commit, scores):
                point = Point(commit.attempt, 0, time.time(), commit.step, scores)
                self._reporter.pass_on([m.Output([], [point])])
                self._reporter.check_best_metric()
            case m.Output(lines):
                attempt = len(self._log.run.attempts)
                marked = [Line(attempt, NO_RANK, x.at, f"[evaluate] {x.text}") for x in lines]
                self._reporter.pass_on([m.Output(marked, [])])
            case e.Warn(text):
                self._reporter.warn(text)
        return None

    def _place(self) -> evaluation.Event | None:
        """Ask the scaler for the worker. Return None while there is no connection to Ray."""
        driver = self._cluster.driver
        if not driver or driver.lost:
            return None
        try:
            if driver is not self._driver:
                self._connect(driver)
            answer = self._scaler.place()
        except ClusterLost:
            return None
        except StartFailed as failure:
            return failure
        self._lacks_room = isinstance(answer, e.Unplaced) and answer.lacks_room
        return answer

    def _score_next(self) -> evaluation.Launched | None:
        with self._log.lock:  # A commit that is being written could otherwise retire the subject.
            if not (subject := self._machine.next_subject(self._log.run)):
                return None
            self._log.pinned = {subject.commit.index} if subject.commit else set()
        [worker], number = self._group.ranks, next(self._numbers)
        self._worker, self._group.is_training = worker, True
        worker.tell(replace(self._launch(worker, subject.source, number), config=subject.config))
        return evaluation.Launched(subject, number)

    def _launch(self, worker: WorkerHandle, source: m.Source, number: int) -> m.Launch:
        """Build the launch without torchrun's variables, which make libraries wait for peers."""
        assert worker.ready
        node, nowhere = worker.node, m.Listening("", 0, 0)
        place = RankPlace(node.id, "", worker.ready.gpus, node_has_gpus="GPU" in node.total)
        [(context, env)] = contexts(self._job, self._log.run.run_id, number, [place], nowhere)
        devices = {name: env[name] for name in VISIBLE_DEVICES if name in env}
        return m.Launch(context, devices, source, None, None, is_evaluation=True)

    def _connect(self, driver: Driver) -> None:
        self._release()
        trainers = self._cluster.group
        self._group = WorkerGroup(trainers.monitor, trainers.reservations, self._inbox)
        self._held.callback(self._group.close)
        self._group.begin_run(self._job, self._log.run, self._code)
        self._scaler = Scaler(self._job, self._log, self._group, self._scaling, lambda _: None)
        self._held.callback(self._scaler.withdraw)
        self._driver = driver

    def _release(self) -> None:
        self._driver = None
        self._held.close()
