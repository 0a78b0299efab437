"""The job's Ray Data pipelines: split anew for each attempt, and shut down after it."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from relight.schema.errors import Error
from relight.schema.job import Job
from relight.tasks import ray_internals, shipping
from relight.tasks.worker import blame, user_code

SHUTDOWN_S = 10


class Feeder:
    """An actor on the owner's node that runs the user's dataset functions."""

    def __init__(self, job: Job, env: dict[str, str]) -> None:
        self._job = job
        self._coordinators: list[Any] = []
        os.environ.update(env)
        os.chdir(job.working_dir or "")

    def split(self, workers: int) -> dict[str, list[bytes]] | Error:
        """Each dataset's iterators, pickled, by rank."""
        from ray.data import DataContext, Dataset

        DataContext.get_current().enable_progress_bars = False
        splits = {}
        for name, reference in self._job.datasets.items():
            loading = True
            try:
                function = user_code.load(reference, self._job.working_dir or "")
                loading = False
                self._send_code_along()
                if not isinstance(dataset := function(), Dataset):
                    message = f"{reference} returned a {type(dataset).__name__}, not a Ray Dataset"
                    return Error("TypeError", message, "final")
                self._send_code_along()
                iterators = dataset.streaming_split(workers, equal=True)
            except Exception as exception:
                return blame.describe(exception, loading=loading)
            self._coordinators.append(ray_internals.split_coordinator(iterators[0]))
            splits[name] = [ray.cloudpickle.dumps(iterator) for iterator in iterators]
        return splits

    def shut_down(self) -> None:
        """Killing a coordinator alone would leave its request to the autoscaler for 180 s."""
        coordinators, self._coordinators = self._coordinators, []
        replies = [coordinator.shutdown_executor.remote() for coordinator in coordinators]
        ray.wait(replies, num_returns=len(replies), timeout=SHUTDOWN_S)
        for coordinator in coordinators:
            ray.kill(coordinator)

    def _send_code_along(self) -> None:
        """Ray Data's workers cannot import from the working folder."""
        folder = os.path.join(self._job.working_dir or "", "")
        for module in list(sys.modules.values()):
            file = str(getattr(module, "__dict__", {}).get("__file__"))
            ours = module.__name__.partition(".")[0] == "relight" if file != "None" else True
            if not ours and file.startswith(folder) and "site-packages" not in file:
                with suppress(ValueError):
                    ray.cloudpickle.register_pickle_by_value(module)


class Datasets:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._feeder: Any = None
        self._is_split = False
        self._shutdowns: list[Future[None]] = []
        if job.datasets:
            self._start()  # early, since it takes seconds to import Ray Data

    def split(self, workers: int, check: Callable[[], None]) -> dict[str, list[bytes]] | Error:
        """`check` is called while waiting, and may raise."""
        if not self._job.datasets:
            return {}
        reply = self._feeder.split.remote(workers).future()
        while not wait([reply], 0.2).done:
            check()
        if reply.exception():
            self._start()
            return Error("DatasetsDied", "the process that runs the dataset functions died", "exit")
        self._is_split = True
        splits: dict[str, list[bytes]] | Error = reply.result()
        return splits

    def shut_down(self) -> None:
        """Start shutting down the attempt's executors. Doing it twice is harmless."""
        if self._is_split:
            self._is_split = False
            self._shutdowns.append(self._feeder.shut_down.remote().future())

    def wait(self) -> None:
        """For every attempt's shutdown, not only the last."""
        self._shutdowns = list(wait(self._shutdowns, SHUTDOWN_S + 1).not_done)

    def close(self) -> None:
        self.shut_down()
        self.wait()
        if self._feeder:
            ray.kill(self._feeder)

    def _start(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        env = {**shipping.environment(self._job), **self._job.env}
        actor = ray.remote(Feeder).options(num_cpus=0, scheduling_strategy=here)
        self._feeder = actor.remote(self._job, env)
