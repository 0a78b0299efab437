"""The worker that scores checkpoints, beside a run's trainers and with resources of its own."""

import itertools
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from relight.schema import bounds
from relight.schema.data import Metrics
from relight.schema.errors import ClusterLost, Error, StartFailed
from relight.schema.events import Line
from relight.schema.job.model import Job
from relight.schema.policies import ScalingPolicy
from relight.storage.runlog.log import Log
from relight.tasks.cluster.connection import Driver
from relight.tasks.cluster.group.scaler import Scaler
from relight.tasks.cluster.group.worker_group import WorkerGroup
from relight.tasks.cluster.group.worker_handle import WorkerHandle
from relight.tasks.cluster.ray_cluster import RayCluster
from relight.tasks.controller import events as e
from relight.tasks.controller.launch import VISIBLE_DEVICES, RankPlace, contexts
from relight.tasks.controller.loop import Inbox
from relight.tasks.protocol import messages as m


class Evaluator:
    """Holds one worker, and runs the job's `evaluate` function on it.

    It uses the connection of the run's cluster, and follows it when that is made anew.
    """

    _group: WorkerGroup
    _scaler: Scaler

    def __init__(
        self, job: Job, code: m.CodeBundle, log: Log, scaling: ScalingPolicy, cluster: RayCluster
    ) -> None:
        self.inbox = Inbox()
        self.unplaced: e.Unplaced | None = None
        """What its worker waits for, if it does."""
        self._job, self._code, self._log = job.for_evaluation(), code, log
        self._scaling, self._cluster = scaling, cluster
        self._driver: Driver | None = None
        self._held = ExitStack()
        self._serials = itertools.count(1)

    def place(self) -> bool:
        """Ask for the worker, and say whether it is ready. Raises `StartFailed`."""
        driver = self._cluster.driver
        if not driver or driver.lost or self._cluster.lacks_room:
            return False
        with suppress(ClusterLost):
            if driver is not self._driver:
                self._connect(driver)
            answer = self._scaler.place()
            self.unplaced = answer if isinstance(answer, e.Unplaced) else None
            return not self.unplaced
        return False

    def idle(self) -> None:
        """Let a moment pass. Training goes first, so its resources are given up if that waits."""
        if self._cluster.lacks_room:
            self.close()
        for _ in self._news(None):
            continue

    def score(
        self,
        source: m.Source,
        config: dict[str, Any] | None,
        show: Callable[[list[Line]], None],
        is_stopped: Callable[[], bool],
    ) -> Metrics | Error | None:
        """Run the function on the placed worker. None if a stop or an eviction cut that short."""
        [worker], serial = self._group.ranks, next(self._serials)
        scores: Metrics = {}
        result: Metrics | Error | None = None
        is_running, is_lost, deadline = True, False, None
        self._group.is_training = True
        worker.tell(replace(self._launch(worker, source, serial), config=config))
        while is_running and not (deadline and time.monotonic() > deadline):
            for news in self._news(worker):
                if isinstance(news, m.Output):
                    show(news.lines)
                    scores |= {k: v for point in news.points for k, v in point.metrics.items()}
                elif result is None and not deadline:
                    result = scores if isinstance(news, m.Returned) else self._error(news, serial)
                is_running &= not isinstance(news, m.Stopped | m.Lost)
                is_lost |= isinstance(news, m.Lost)
            is_evicted = worker.node.id in self._group.monitor.warned or not self._is_connected
            if not deadline and (result is not None or is_evicted or is_stopped()):
                worker.tell(m.Stop())
                deadline = time.monotonic() + bounds.FAILED_EXIT_S + bounds.BRIEF_WAIT_S
        if is_running:
            worker.kill("could not kill its evaluation")
        elif not is_lost:
            self._store_outputs(worker, is_stopped)
        self._group.is_training = False
        self._group.assign([])
        if isinstance(result, Error) and self._driver:
            self._driver.probe()
            return None if is_evicted or not self._is_connected else result
        return result

    def close(self) -> None:
        self._driver = None
        self._held.close()

    @property
    def _is_connected(self) -> bool:
        return self._driver is not None and not self._driver.lost

    def _connect(self, driver: Driver) -> None:
        self.close()
        trainers = self._cluster.group
        self._group = WorkerGroup(trainers.monitor, trainers.reservations, self.inbox)
        self._held.callback(self._group.close)
        self._group.begin_run(self._job, self._log.run, self._code)
        self._scaler = Scaler(self._job, self._log, self._group, self._scaling, lambda _: None)
        self._held.callback(self._scaler.withdraw)
        self._driver = driver

    def _store_outputs(self, worker: WorkerHandle, is_stopped: Callable[[], bool]) -> None:
        """Wait until the function's files are stored: the run's clean-up removes partial ones."""
        worker.tell(m.StoreOutputs())
        while self._is_connected and not is_stopped():
            batch = list(self._news(worker))
            if any(isinstance(news, m.OutputsStored | m.Lost) for news in batch):
                return

    def _launch(self, worker: WorkerHandle, source: m.Source, serial: int) -> m.Launch:
        """Build the launch without torchrun's variables, or libraries would wait for a group."""
        assert worker.ready
        node, nowhere = worker.node, m.Listening("", 0, 0)
        place = RankPlace(node.id, "", worker.ready.gpus, node_has_gpus="GPU" in node.total)
        [(context, env)] = contexts(self._job, self._log.run.run_id, serial, [place], nowhere)
        devices = {name: env[name] for name in VISIBLE_DEVICES if name in env}
        return m.Launch(context, devices, source, None, None, is_evaluation=True)

    def _error(self, news: m.News, serial: int) -> Error | None:
        timeout_s = self._job.failure.stall_timeout_s
        match news:
            case m.Failed(error):
                return replace(error, rank=None)
            case m.Lost(reason):
                return Error("WorkerLost", f"the evaluation's worker {reason}", "lost")
            case m.Status() if news.attempt == serial and timeout_s and news.quiet_s > timeout_s:
                fix = "If that is normal, call heartbeat() or raise failure.stall_timeout_s."
                return Error("Stalled", f"it was silent for {timeout_s:g} s. {fix}", "stall")
        return None

    def _news(self, worker: WorkerHandle | None) -> Iterator[m.News]:
        """Yield this worker's news, from the next batch that comes within a tick."""
        try:
            item = self.inbox.get(timeout=bounds.TICK_S)
        except queue.Empty:
            return
        for event in self._group.receive(*item) if item and self._driver else ():
            if isinstance(event, e.NewWorkerFailed):
                raise StartFailed(f"A worker cannot start {event.error.message}")
            if isinstance(event, e.WorkerNews) and worker and event.worker == worker.id:
                yield from event.news
