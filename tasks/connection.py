"""This process's connection to a Ray cluster."""

import logging
import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import ray

from relight.schema.errors import Refused, RelightError
from relight.tasks import ray_internals
from relight.tasks.cancel import keeping_handlers

REACH_S = 5


def check_reachable(address: str) -> None:
    """Ray itself would try a wrong address for minutes, in silence."""
    if address == "local":
        if ray.is_initialized():
            raise Refused(
                "cluster: local starts a new Ray, but this process is connected to one already. "
                "Set cluster: auto to use that one."
            )
    elif address != "auto" and not ray.is_initialized():
        host, _, port = address.rpartition(":")
        if not answers(host.strip("[]"), int(port), REACH_S):
            raise Refused(f"No Ray head answers at {address}. Start one, or set cluster: local.")


def answers(host: str, port: int, timeout_s: float) -> bool:
    try:
        socket.create_connection((host, port), timeout_s).close()
    except (OSError, OverflowError):
        return False
    return True


@contextmanager
def connected(address: str, *, embedded: bool = False) -> Iterator[None]:
    """A connection that the caller's process has made itself is used, and left open."""
    if ray.is_initialized():
        ours = ray.get_runtime_context().gcs_address
        if address != "auto" and address.rpartition(":")[2] != ours.rpartition(":")[2]:
            raise RelightError(f"This process is connected to the Ray at {ours}, not {address}.")
        yield
        return
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    reach = ray_internals.loopback_only() if embedded else nullcontext()
    with keeping_handlers(), reach, warnings.catch_warnings():  # ray.init takes over SIGTERM
        warnings.simplefilter("ignore")
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise RelightError(f"Cannot join the Ray cluster at {address}: {error}") from None
    with ray_internals.silenced():
        try:
            yield
        finally:
            with keeping_handlers():
                ray.shutdown()


def reservation_name(run_url: str, term: int, serial: int) -> str:
    return f"relight {run_url} {term} {serial}"


def evict_earlier_owners(run_url: str, term: int) -> None:
    """Free what they hold. Ray does that for a dead owner, but not for one that is only paused."""
    for hex_id, group in ray.util.placement_group_table().items():
        name, _, rest = group["name"].rpartition(" ")[0].rpartition(" ")
        if name == f"relight {run_url}" and int(rest) < term and group["state"] != "REMOVED":
            ray.util.remove_placement_group(ray_internals.placement_group_of(hex_id))
