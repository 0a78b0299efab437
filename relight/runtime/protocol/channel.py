"""Messages and file descriptors between processes on one node."""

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
        """Our end, and the descriptor of the other."""
        ours, theirs = socket.socketpair()
        return cls(ours.detach()), theirs.detach()

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        # A dead peer is not the sender's concern: whoever receives from it learns of that.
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
        """Give the peer an end of file, and go on listening."""
        with self._sending, suppress(OSError), self._socket() as carrier:
            carrier.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with self._sending:
            self._connection.close()

    def _socket(self) -> socket.socket:
        return socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
