"""Moves a buffer's files from one node's memory to another node, for a restore or for a copy.

A request is a buffer's stamp and a range of bytes, and the answer is those bytes. A stamp is a
secret that only the run's controller hands out, so nobody else gets an answer. A reader checks the
files' hashes, since the buffer may be refilled while it is being sent.
"""

import fcntl
import json
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from relight import bounds
from relight.runtime.protocol import buffers
from relight.runtime.protocol.messages import Holder
from relight.runtime.worker.checkpoints.buffer import Buffer
from relight.storage.sharing import Cuts
from relight.storage.threads import background
from relight.training import contention

REQUEST = struct.Struct(f"!{buffers.STAMP_BYTES}sQQ")
CUTS = 0, 0
"""No file has this range. It asks for the pieces of the buffer's files, as JSON."""
PART_BYTES = 4 << 20

Request = tuple[bytes, int, int]
Otherwise = Callable[[Request, socket.socket, BinaryIO], None]


def serve(
    listener: socket.socket, served: Callable[[], Iterable[Buffer]], otherwise: Otherwise
) -> None:
    """Answer requests for as long as the worker lives. `otherwise` gets those for no buffer."""
    while True:
        with suppress(ConnectionError):
            background(_answer, listener.accept()[0], served, otherwise)


def read(holder: Holder, name: str) -> Iterator[bytes | None]:
    """Yield a file in pieces. It is cut short if the holder is gone or its buffer was refilled."""
    start, end = holder.extents[name]
    with suppress(OSError), asking(holder, start, end) as peer, peer.makefile("rb") as stream:
        yield from iter(lambda: stream.read(PART_BYTES), b"")
    yield b""  # Without a piece, an empty file would not be created.


def read_cuts(holder: Holder) -> dict[str, Cuts] | None:
    """Return the pieces of the buffer's large files, or None if the buffer has been refilled."""
    with asking(holder, *CUTS) as peer, peer.makefile("rb") as stream, suppress(ValueError):
        found = json.load(stream)
        return {name: [(size, digest) for size, digest in found[name]] for name in found}
    return None


@contextmanager
def asking(holder: Holder, start: int, end: int) -> Iterator[socket.socket]:
    """Yield a connection on which these bytes of the holder's buffer arrive."""
    with socket.create_connection(holder.address, bounds.PEER_S) as peer:
        peer.sendall(REQUEST.pack(holder.stamp, start, end))
        yield peer


def _answer(
    peer: socket.socket, served: Callable[[], Iterable[Buffer]], otherwise: Otherwise
) -> None:
    peer.settimeout(bounds.PEER_S)
    with peer, peer.makefile("rb") as stream, suppress(OSError, struct.error):
        stamp, start, end = REQUEST.unpack(stream.read(REQUEST.size))
        buffer = next((b for b in served() if secrets.compare_digest(b.stamp, stamp)), None)
        if not buffer:
            otherwise((stamp, start, end), peer, stream)
        elif (start, end) == CUTS:
            peer.sendall(json.dumps(dict(buffer.cuts)).encode())
        elif end > start:
            with buffers.opened(buffers.path_of(buffer.fd), stamp) as file:
                if file:
                    # With the lock held, a refill would have to take new memory.
                    fcntl.flock(file, fcntl.LOCK_UN)
                    cost_s = contention.start_measuring(time.thread_time)
                    peer.sendfile(file, start, end - start)
                    buffer.sending_s += cost_s()
