"""Moves a save from one node's memory to another node, so that a restore waits for no storage.

A request is a buffer's stamp and a range of bytes, and the answer is those bytes.
"""

import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress

from relight import bounds
from relight.runtime.protocol import buffers
from relight.runtime.protocol.messages import Holder
from relight.storage.threads import background

REQUEST = struct.Struct(f"!{buffers.STAMP_BYTES}sQQ")
PART_BYTES = 4 << 20


def serve(listener: socket.socket, paths: Callable[[], list[str]]) -> None:
    """Answer requests for the buffers at these paths, for as long as the worker lives."""
    while True:
        with suppress(ConnectionError):
            background(_answer, listener.accept()[0], paths())


def read(holder: Holder, name: str) -> Iterator[bytes | None]:
    """Yield a file in pieces. It is cut short if the holder is gone or its buffer was refilled."""
    with suppress(OSError), socket.create_connection(holder.address, bounds.PEER_S) as peer:
        peer.sendall(REQUEST.pack(holder.stamp, *holder.extents[name]))
        with peer.makefile("rb") as stream:
            yield from iter(lambda: stream.read(PART_BYTES), b"")
    yield b""  # Without a piece, an empty file would not be created.


def _answer(peer: socket.socket, paths: list[str]) -> None:
    peer.settimeout(bounds.PEER_S)
    with peer, peer.makefile("rb") as stream, suppress(OSError, struct.error):
        stamp, start, end = REQUEST.unpack(stream.read(REQUEST.size))
        for path in paths:
            with buffers.opened(path, stamp) as buffer:
                if buffer and end > start:
                    peer.sendfile(buffer, start, end - start)
