"""A Ray cluster on the nodes of a Slurm allocation, which only holders of its token can join.

The head runs beside the controller. One srun starts this module on every node. When the controller
closes srun's stdin, or dies, each node sees the end of its input and kills its Ray.
"""

import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from relight import bounds
from relight.job.model import Job
from relight.runtime.embedded import allocation, ray_head
from relight.runtime.embedded.service import Service

TASK_VARIABLES = (
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_NTASKS_PER_NODE",
)
"""The variables of srun's task. Lightning and others would take a trainer's rank from them."""


class SlurmRay:
    def __init__(self, job: Job) -> None:
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        """The environment variables that a process needs in order to join the cluster."""
        self._has_datasets = bool(job.datasets)
        self._srun: subprocess.Popen[bytes] | None = None
        self._head = _service(self.env, self._has_datasets, num_cpus=0, num_gpus=0)

    def address(self, what: str, check: Callable[[], None]) -> str:
        """Wait for the head, start the nodes, and return the head's address. They join soon."""
        address, nodes = self._head.address(what, check), allocation.nodes()
        on_every_node = f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"
        with_all_of_it = "--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"
        outliving_a_node = "--no-kill", "--kill-on-bad-exit=0", "--wait=0"
        options = *on_every_node, *with_all_of_it, *outliving_a_node
        node = sys.executable, "-Pm", __name__, address, str(int(self._has_datasets))
        self._srun = subprocess.Popen(
            ["srun", "--job-name=relight", *options, *node],
            env=os.environ | self.env,
            stdin=subprocess.PIPE,
            start_new_session=True,  # the save after a signal still needs the nodes
        )
        return address

    def stop(self) -> None:
        if self._srun:
            with suppress(subprocess.TimeoutExpired):
                self._srun.communicate(timeout=bounds.SERVICE_STOP_S)
        self._head.stop()


def _service(env: dict[str, str], has_datasets: bool, **settings: Any) -> Service:
    if not has_datasets:
        settings["object_store_memory"] = ray_head.SMALL_OBJECT_STORE_BYTES
    return Service(ray_head.__name__, {"node_ip_address": None, **settings}, env)


def _serve_node(address: str, has_datasets: bool) -> None:
    # Ignore SIGTERM. The controller learns its cause from Slurm, and needs the raylet to save.
    signal.signal(signal.SIGTERM, lambda *_: None)
    for name in TASK_VARIABLES:
        os.environ.pop(name, None)
    cpus = int(os.environ["SLURM_CPUS_ON_NODE"])
    raylet = _service({}, has_datasets, gcs_address=address, num_cpus=cpus)
    try:
        raylet.address(f"Ray on {os.environ['SLURMD_NODENAME']}")
        sys.stdin.read()
    finally:
        raylet.stop()


if __name__ == "__main__":
    _serve_node(sys.argv[1], sys.argv[2] == "1")
