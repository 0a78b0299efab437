"""Tells whether a Prefect runner or worker is up to start a deployment's flow runs.

Prefect calls a deployment ready from its runner's first poll until a minute after its last. That is
too slow for a `relight serve` that is restarted at once. So `serve` names its process in the
deployment's version, and a caller on the same machine checks whether that process is alive.
"""

import re
import socket
from contextlib import suppress

import psutil
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import DeploymentStatus, WorkPoolStatus
from prefect.client.schemas.responses import DeploymentResponse


def version_of(process: psutil.Process) -> str:
    """Return the deployment version that identifies this process.

    It includes the start time, in seconds since boot, because a later process may get the same id.
    """
    started_s = process.create_time() - psutil.boot_time()
    return f"process {process.pid} on {socket.gethostname()}, started at {started_s:.2f}"


def local_pid(deployment: DeploymentResponse) -> int | None:
    """Return the id of the process that last served the deployment, if it ran on this machine."""
    host = re.escape(socket.gethostname())
    named = re.match(rf"process (\d+) on {host},", deployment.version or "")
    return int(named[1]) if named else None


def has_runner(deployment: DeploymentResponse) -> bool:
    if (pid := local_pid(deployment)) is None:
        # A runner pauses its deployments as it stops.
        return deployment.status == DeploymentStatus.READY and not deployment.paused
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        is_alive = process.status() != psutil.STATUS_ZOMBIE
        return is_alive and version_of(process) == deployment.version
    return False


def lacking(client: SyncPrefectClient, deployment: DeploymentResponse) -> str | None:
    """Describe what must come up before the deployment's flow runs can start, or return None."""
    if not (name := deployment.work_pool_name):
        if has_runner(deployment):
            return None
        return f"a runner, since nothing serves {deployment.name}. Start `relight serve`"
    pool = client.read_work_pool(name)
    if pool.is_paused:
        return f"the work pool {name}, which is paused. Resume it in Prefect"
    if pool.status == WorkPoolStatus.NOT_READY:
        return f"a worker, since none is up in the work pool {name}. Start deploy/worker.sh"
    return None
