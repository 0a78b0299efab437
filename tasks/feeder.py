"""The actor that runs the job's dataset functions, and holds their Ray Data pipelines."""

import os
import sys
from contextlib import suppress
from typing import Any

import ray

from relight.schema.errors import Error
from relight.schema.job import Job
from relight.tasks import ray_internals
from relight.tasks.datasets import SHUTDOWN_S, Splits
from relight.tasks.worker import blame, user_code


class Feeder:
    """An actor on the owner's node that runs the user's dataset functions."""

    def __init__(self, job: Job, env: dict[str, str]) -> None:
        self._job = job
        self._coordinators: list[Any] = []
        os.environ.update(env)
        os.chdir(job.working_dir or "")

    def split(self, workers: int) -> Splits | Error:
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
