"""The controller's side of the job's Ray Data pipelines.

`ray_cluster` has them split anew for each attempt, and shut down after it. The pipelines themselves
are built by an actor, `runtime/datasets/feeder.py`.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from relight import bounds
from relight.errors import Error
from relight.job.model import Job
from relight.runtime.cluster import packages, private_requirements
from relight.runtime.cluster.connection import Driver
from relight.runtime.controller.events import DatasetsSplit
from relight.runtime.datasets import Splits
from relight.runtime.datasets.trainer_datasets import TrainerDatasets
from relight.runtime.protocol import environment
from relight.runtime.protocol.messages import DatasetsFactory

FEEDER = "feeder"


class Datasets:
    def __init__(self, job: Job, driver: Driver, wake: Callable[[], None]) -> None:
        self._job, self._driver, self._wake = job, driver, wake
        self._splitting: Future[Splits | Error] | None = None
        self._splits: Splits = {}
        self._is_split = False
        self._shutdowns: list[Future[None]] = []
        if job.datasets:
            self._start()  # early, since it takes seconds to import Ray Data

    def split(self, workers: int) -> DatasetsSplit | None:
        """Begin to split the datasets. If this returns None, `take_split` has the answer later."""
        if not self._job.datasets:
            return DatasetsSplit()
        self._splits, self._is_split = {}, True
        self._splitting = self._driver.submit("call_actor", FEEDER, "split", workers)
        self._splitting.add_done_callback(lambda _: self._wake())
        return None

    def take_split(self) -> DatasetsSplit | None:
        if not (self._splitting and self._splitting.done()):
            return None
        reply, self._splitting = self._splitting, None
        if death := reply.exception():
            self._start()
            if failure := packages.install_failure(death):
                message = f"the dataset functions cannot run {failure.message}"
                return DatasetsSplit(Error(failure.type, message, "final"))
            message = "the process that runs the dataset functions died"
            return DatasetsSplit(Error("DatasetsDied", message, "exit"))
        if isinstance(splits := reply.result(), Error):
            return DatasetsSplit(splits)
        self._splits = splits
        return DatasetsSplit()

    def of_rank(self, rank: int) -> DatasetsFactory | None:
        shards = {name: by_rank[rank] for name, by_rank in self._splits.items()}
        return partial(TrainerDatasets, shards) if shards else None

    def shut_down(self) -> None:
        """Start shutting down the attempt's executors. Doing it twice is harmless."""
        if self._is_split:
            self._is_split = False
            self._shutdowns.append(self._driver.submit("call_actor", FEEDER, "shut_down"))

    def wait(self) -> None:
        """Wait for the executors to shut down, including those of earlier attempts."""
        if not self._driver.lost:
            self._shutdowns = list(wait(self._shutdowns, bounds.DATASETS_SHUTDOWN_S + 1).not_done)

    def close(self) -> None:
        self.shut_down()
        self.wait()
        self._driver.send("kill_actor", FEEDER)

    def _start(self) -> None:
        env = {**environment.environment(self._job), **self._job.env}
        runtime_env = private_requirements.moved_out(packages.runtime_env(self._job))
        self._driver.send("start_feeder", FEEDER, self._job, env, runtime_env)
