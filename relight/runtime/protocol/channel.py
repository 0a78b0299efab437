"""Carries pickled messages and file descriptors between two processes on one node.

A worker uses channels to talk to its trainer, its fork servers and their reapers.
"""

from __future__ import annotations

import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

MAX_FDS = 8


class Channel:
    """One end of a socket pair. Any thread may send; `receive` gives None once the peer is gone."""

    def __init__(self, fd: int) -> None:
        self._connection = Connection(fd)
        self._sending = threading.Lock()

    @classmethod
    def pair(cls) -> tuple[Channel, int]:
        """Return one end as a channel, and the other as a descriptor for the other process."""
        ours, theirs = socket.socketpair()
        return cls(ours.detach()), theirs.detach()

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        # A send to a dead peer is ignored. The thread that receives from it learns of the death.
        with self._sending, suppress(OSError):
            self._connection.send(message)
            if fds:
                with self._socket() as carrier:
                    socket.send_fds(carrier, [b"."], fds)

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            return None

    def receive_fds(self) -> list[int]:
        with self._socket() as carrier:
            return socket.recv_fds(carrier, 1, MAX_FDS, socket.MSG_CMSG_CLOEXEC)[1]

    def hang_up(self) -> None:
        """Stop sending, so that the peer's `receive` returns None. This end can still receive."""
        with self._sending, suppress(OSError), self._socket() as carrier:
            carrier.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with self._sending:
            self._connection.close()

    def _socket(self) -> socket.socket:
        return socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
