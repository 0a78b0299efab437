"""The real controller, workers and trainers on this machine, with neither Ray nor Prefect.

Each worker is a plain process. A run of many attempts costs one start of them.
"""

import os
import uuid
from contextlib import ExitStack

from relight.flows.policies import saving
from relight.run.records import Claimed
from relight.runtime.controller import events as e
from relight.runtime.controller.callbacks import Callbacks
from relight.runtime.controller.cancel import Cancel
from relight.runtime.controller.launch import RankPlace
from relight.runtime.controller.loop import Controller, Inbox
from relight.runtime.controller.reporter import Reporter, Watcher
from relight.runtime.controller.states import (
    Draining,
    Failing,
    Rescuing,
    Running,
    Starting,
    Stopping,
)
from relight.runtime.files.code import read_code
from relight.runtime.protocol import messages as m
from relight.storage.runlog import lease
from relight.storage.store import Store
from relight.storage.threads import background
from tests.plain.worker import ADDRESS, Actor

STARTS_WARM = False
"""The fixture `warm_workers` sets it. Otherwise each worker imports its libraries itself."""


class PlainWorker:
    def __init__(self, node, prepare, inbox):
        self.id, self.node, self.is_ready, self.is_lost = uuid.uuid4().hex, node, False, False
        self._actor = Actor(node, prepare.job, os.environ, is_warm=STARTS_WARM)
        self.process = self._actor.process
        self.tell(prepare)
        background(self._listen, inbox)

    def tell(self, command):
        return self._actor.call("tell", command)

    def _listen(self, inbox):
        while not (reply := self._actor.call("poll")).exception():
            self.is_ready |= any(isinstance(each, m.Ready) for each in reply.result())
            inbox.put(e.WorkerNews(self.id, reply.result()))
        inbox.put(e.WorkerNews(self.id, [m.Lost("died")]))

    def close(self):
        self.tell(m.Close()).exception()
        self.process.kill()
        self.process.wait()


class PlainCluster:
    """A spare takes the rank of a lost worker. If none is left, a new worker does."""

    def __init__(self, nodes, gpus, prepare, inbox, spares=()):
        self._gpus = gpus
        self._start = lambda node: PlainWorker(node, prepare, inbox)
        self.workers, self.spares = list(map(self._start, nodes)), list(map(self._start, spares))

    @property
    def everyone(self):
        return *self.workers, *self.spares

    def carry_out(self, command):
        match command:
            case e.Send(message, rank):
                for worker in self.workers if rank is None else [self.workers[rank]]:
                    worker.tell(message)
            case e.Tell(worker_id, message):
                for worker in self.everyone:
                    if worker.id == worker_id:
                        worker.tell(message)
            case e.Connect():
                return e.Connected()
            case e.Place():
                for rank, worker in enumerate(self.workers):
                    if worker.is_lost:
                        worker.close()
                        self.workers[rank] = (
                            self.spares.pop() if self.spares else self._start(worker.node)
                        )
                if all(worker.is_ready for worker in self.everyone):
                    nodes = [worker.node for worker in self.workers]
                    return e.Placed([worker.id for worker in self.workers], nodes, nodes)
                return e.Unplaced("workers to start", lacks_room=False)
            case e.SplitDatasets():
                return e.DatasetsSplit()
            case e.DumpStacks(is_stall):
                return e.Stacks(
                    dict.fromkeys(range(len(self.workers)), m.Stack("", False)), is_stall
                )
            case e.KillWorker(rank):
                self.workers[rank].process.kill()
        return None

    def events(self, item):
        for worker in self.everyone if item and m.Lost("died") in item.news else ():
            worker.is_lost |= worker.id == item.worker
        starting = {worker.id for worker in self.workers if not worker.is_ready}
        if item and item.worker in starting and {m.Lost, m.Failed} & set(map(type, item.news)):
            raise RuntimeError(f"A worker did not start: {item.news}")
        return [item] if item else []

    def begin_attempt(self):
        return [RankPlace(worker.node, ADDRESS, self._gpus) for worker in self.workers]

    def end_attempt(self):
        pass

    def close(self):
        for worker in self.everyone:
            worker.close()


def run(job, run_id, *, max_attempts=10, nodes=None, spares=(), watcher=None):
    """The run, once an attempt has finished or there have been `max_attempts`.

    Workers that ask for a GPU all get the first.
    """
    gpus = ("0",) if "GPU" in job.demand(0) else ()
    storage, inbox = Store(job.storage, job.storage_options), Inbox()
    claimed = Claimed(owner=lease.this_process(), job=job.model_dump(mode="json"))
    log = lease.claim(storage, run_id, lambda run: claimed)
    env = {"OMP_NUM_THREADS": "1"}
    prepare = m.Prepare(job, run_id, log.term, uuid.uuid4().hex, env, (), read_code(job).bundle)
    with ExitStack() as stack:
        cancel = Cancel(lambda: inbox.put(None))
        reporter = Reporter(log, watcher or Watcher(), Callbacks(job, cancel.is_requested))
        stack.callback(reporter.journal.close)
        cluster = PlainCluster(nodes or ["one"] * job.workers.max, gpus, prepare, inbox, spares)
        stack.callback(cluster.close)
        controller = Controller(job, storage, log, cluster, reporter, cancel, inbox, saving)
        for _ in range(max_attempts):
            controller.new_attempt()
            controller.run_while(Starting, Running, Stopping, Failing, Rescuing, Draining)
            controller.end_attempt()
            if log.run.attempts[-1].outcome == "finished":
                break
        controller.store_pending()
    return log.run
