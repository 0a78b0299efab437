"""Where an attempt's ranks meet. Each attempt gets a new store, by default on a free port."""

import errno
import re
import signal
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil

from relight import bounds
from relight.errors import RelightError
from relight.job.model import Job


def listen_for(job: Job, address: str) -> tuple[str, socket.socket]:
    """Open an attempt's socket, on the port that a script's `env` names if it names one.

    Such a script may spell out the address too. So on a cluster the port is open on every
    interface, as under torchrun. A node that is on loopback stays there, unless told otherwise.
    """
    if not (job.is_script and (port := job.env.get("MASTER_PORT"))):
        return listen(address, job.port_range)
    if not (port.isdecimal() and int(port) < 65536):
        raise RelightError(f"env.MASTER_PORT should be a port's number, and is {port!r}.")
    where = "::" if ":" in address else "0.0.0.0"
    if address == "127.0.0.1":
        where = address = job.env.get("MASTER_ADDR", address)
    deadline = time.monotonic() + bounds.WORKER_CLOSE_S  # the last attempt's store may be closing
    while True:
        try:
            return address, _server(where, int(port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise RelightError(
                    f"cannot listen on port {port} of {address}: {error.strerror}. Change "
                    "--master-port or --master-addr, or leave them out to let relight choose."
                ) from None
        time.sleep(0.02)


def listen(address: str, ports: range) -> tuple[str, socket.socket]:
    """The socket stays open, so nobody else can take its port."""
    if address == "127.0.0.1":
        # torch would reach that as ::ffff:127.0.0.1, and ask a name server what that is called.
        with suppress(OSError, ValueError):
            if re.search(r"(?m)^::1\s(.*\s)?localhost(\s|$)", Path("/etc/hosts").read_text()):
                return "localhost", listen_on("::1", ports)
    return address, listen_on(address, ports)


def listen_on(address: str, ports: range) -> socket.socket:
    for port in ports:
        try:
            return _server(address, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise RelightError(
        f"every port from {ports[0]} to {ports[-1]} is taken on {address}. Widen `ports`: each "
        "worker on a node needs one, and rank 0 another."
    )


def _server(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def serve(address: str, port: int, fd: int) -> None:
    """Run the store in a process of its own, so that it outlives any one rank."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    store = TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=fd)
    while store:
        signal.pause()


def join(backend: str, device: str, stall_timeout_s: float | None) -> None:
    """Start the process group from torchrun's environment variables."""
    import torch
    import torch.distributed as dist

    if device != "cpu":
        torch.cuda.set_device(device)
    # Above the stall timeout, so that a hang is reported with stacks and not as a bare timeout.
    timeout_s = (
        min(stall_timeout_s * 2 + 60, bounds.NO_TIMEOUT_S)
        if stall_timeout_s
        else bounds.NO_TIMEOUT_S
    )
    dist.init_process_group(
        # With both, collectives on CPU tensors work in a GPU job too.
        "cpu:gloo,cuda:nccl" if backend == "nccl" else backend,
        timeout=timedelta(seconds=timeout_s),
    )
    # Or a rank that returns at once would hang up on peers that are still connecting.
    dist.all_reduce(torch.zeros(1))


def interface(address: str) -> dict[str, str]:
    """The variables that point gloo and NCCL at the interface which has the node's address.

    By itself gloo follows the host name, often to loopback, and NCCL takes the first that it finds.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}  # = is "exactly"
    return {}
