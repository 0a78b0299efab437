"""Reaching a Ray cluster. Ray is imported only by a process that joins one."""

import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from relight.schema.errors import Refused, RelightError
from relight.tasks.cancel import keeping_handlers

REACH_S = 5


def own_address() -> str | None:
    """The address of the head that this process is connected to, if it is."""
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else None


def check_reachable(address: str) -> None:
    """Ray itself would try a wrong address for minutes, in silence."""
    if address == "local":
        if own_address():
            raise Refused(
                "cluster: local starts a new Ray, but this process is connected to one already. "
                "Set cluster: auto to use that one."
            )
    elif address != "auto" and not own_address() and not answers(*host_and_port(address), REACH_S):
        raise Refused(f"No Ray head answers at {address}. Start one, or set cluster: local.")


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def knock(host: str, port: int, timeout_s: float) -> None:
    socket.create_connection((host, port), timeout_s).close()


def answers(host: str, port: int, timeout_s: float) -> bool:
    try:
        knock(host, port, timeout_s)
    except (OSError, OverflowError):
        return False
    return True


@contextmanager
def connected(address: str, *, embedded: bool = False) -> Iterator[None]:
    """A connection that the caller's process has made itself is used, and left open."""
    if ours := own_address():
        if address != "auto" and address.rpartition(":")[2] != ours.rpartition(":")[2]:
            raise RelightError(f"This process is connected to the Ray at {ours}, not {address}.")
        yield
        return
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    from relight.tasks import ray_internals

    reach = ray_internals.loopback_only() if embedded else nullcontext()
    with keeping_handlers(), reach, warnings.catch_warnings():  # ray.init takes over SIGTERM
        warnings.simplefilter("ignore")
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise RelightError(f"Cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        with keeping_handlers():
            ray.shutdown()
