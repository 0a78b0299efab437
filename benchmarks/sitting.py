"""What the benchmarks of one sitting share: a cluster, a server, and samples that serve twice."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import ray

from benchmarks.training import RELIGHT, SYSTEMS, Training, Workload
from tests.prefect_server import PrefectServer
from tests.ray_cluster import RayCluster
from tests.waiting import until

CPUS = 2


class Sitting(ExitStack):
    def __init__(self, quick: bool) -> None:
        super().__init__()
        self.quick = quick
        self.repeats = 1 if quick else 3
        self.launches_s: dict[str, list[float]] = {system: [] for system in SYSTEMS}
        self.restarts_s: list[float] = []

    @contextmanager
    def embedded(self, system: str, **workload: object) -> Iterator[Training]:
        """A run that starts all that it needs, from its first step on. Each is a launch sample."""
        self.close()
        with Training(system, Workload(**workload)) as training:
            self.launches_s[system].append(training.launch_s())
            yield training

    @contextmanager
    def on_cluster(self, system: str, **workload: object) -> Iterator[Training]:
        """A run on a Ray cluster and a Prefect server that are up, from its first step on."""
        address, url = self.cluster.address, self._server.url
        self.until_free()
        with Training(system, Workload(cluster=address, prefect_url=url, **workload)) as training:
            training.launch_s()
            yield training

    def until_free(self) -> None:
        assert self.cluster
        until(lambda: ray.available_resources().get("CPU") == CPUS, "a free cluster", 60)

    @property
    def env(self) -> dict[str, str]:
        """For a command that is to use the cluster and the server."""
        return {
            **os.environ,
            "RAY_ADDRESS": self.cluster.address,
            "PREFECT_API_URL": self._server.url,
        }

    def plain_restarts_s(self) -> list[float]:
        """relight's time from a SIGKILL to the next step, measured now if it is not known yet."""
        if not self.restarts_s:
            with self.on_cluster(RELIGHT, save_every=10) as training:
                training.train_for(1 if self.quick else 5)
                for _ in range(self.repeats):
                    training.train_for(1)
                    self.restarts_s.append(training.kill())
        return self.restarts_s

    @cached_property
    def cluster(self) -> RayCluster:
        cluster = self.enter_context(RayCluster(num_cpus=CPUS))
        self._server = self.enter_context(PrefectServer())
        ray.init(cluster.address, log_to_driver=False, logging_level="ERROR")
        self.callback(ray.shutdown)
        self.callback(vars(self).pop, "cluster")
        return cluster
