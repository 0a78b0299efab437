"""The Ray actor that wraps a worker, so that the `worker` package need not import Ray."""

import os

import psutil
import ray

from relight.runtime.cluster import priority
from relight.runtime.protocol.messages import News
from relight.runtime.worker.worker import Host, WorkerProcess


class WorkerActor(WorkerProcess):
    def __init__(self) -> None:
        priority.restore()
        host = Host(
            node_id=ray.get_runtime_context().get_node_id(),
            address=ray.util.get_node_ip_address(),
            gpus=tuple(map(str, ray.get_gpu_ids())),
            joined_at=psutil.Process(os.getppid()).create_time(),  # the raylet's start
        )
        super().__init__(host)

    @ray.method(concurrency_group="poll")
    def poll(self) -> list[News]:  # type: ignore[override]
        return super().poll()
