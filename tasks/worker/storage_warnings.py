"""Passes on storage's warnings, which would otherwise end in a Ray log that nobody reads."""

import logging
import socket
from collections.abc import Callable


def forward(show: Callable[[str], object]) -> None:
    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(f"[relight] on {socket.gethostname()}: {record.getMessage()}")

    logging.getLogger("relight.storage").addHandler(Forwarder(logging.WARNING))
