"""Turns what a trainer prints, and what storage warns of on its node, into lines for the run."""

import codecs
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator

from relight import bounds
from relight.gate import conceal

MAX_LINE_CHARS = 16_000
NOISE = "[c10d] The hostname of the client socket cannot be retrieved"
"""torch prints this harmless warning at each start if a node's address has no host name."""


def lines(fd: int, on_read: Callable[[], object] = lambda: None) -> Iterator[str]:
    """Yield the lines that come through a pipe, with secrets concealed, until the pipe is closed.

    A progress bar, which redraws its line, is yielded only every few seconds and when it ends.
    """
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    rest, shown_at = "", time.monotonic()
    while chunk := os.read(fd, 1 << 16):
        on_read()
        # Lines are concealed again later, but by then a cut in a long line may have split a secret.
        *whole, rest = conceal(rest + decoder.decode(chunk)).split("\n")
        for line in (line for line in whole if NOISE not in line):
            line = _last_drawn(line)
            yield from (
                line[i : i + MAX_LINE_CHARS] for i in range(0, len(line) or 1, MAX_LINE_CHARS)
            )
        if "\r" in rest[:-1]:
            rest = rest[rest.rindex("\r", 0, -1) :]
            if time.monotonic() - shown_at > bounds.REDRAW_S:
                shown_at = time.monotonic()
                yield _last_drawn(rest)[:MAX_LINE_CHARS]
        while len(rest) > 2 * MAX_LINE_CHARS:  # The tail is kept, as a secret may end in it.
            yield rest[:MAX_LINE_CHARS]
            rest = rest[MAX_LINE_CHARS:]
    if rest:
        yield _last_drawn(rest)


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


def forward_storage_warnings(show: Callable[[str], object]) -> None:
    """Pass storage's warnings to `show`. Otherwise they end in a Ray log that nobody reads."""

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(f"[relight] on {socket.gethostname()}: {record.getMessage()}")

    logging.getLogger("relight.storage").addHandler(Forwarder(logging.WARNING))
