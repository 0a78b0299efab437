"""Keeps what Prefect says, and relight has said better, off the terminal."""

import logging
import os
import sys
from collections.abc import Callable

from relight.schema.errors import RelightError

SERVED = "RELIGHT_SERVED"
"""Set for the processes that `relight serve` starts, which share its terminal."""


def quieten_prefect() -> None:
    """The watcher has the terminal. Prefect's logs still go to its server."""
    logging.raiseExceptions = False  # or each batch of logs that is not taken prints an error
    for name in ("prefect._internal.concurrency", "EventsWorker", "APILogWorker"):
        logging.getLogger(name).addFilter(lambda record: False)
    _filter_console(lambda record: not record.name.startswith("prefect"))


def drop_chatter() -> None:
    """Keep the runs' own lines, and Prefect's warnings. It would add several for each task."""
    prefects = os.path.join(os.path.dirname(sys.modules["prefect"].__file__ or ""), "")

    def is_news(record: logging.LogRecord) -> bool:
        raised = record.exc_info and record.exc_info[1]
        routine = record.levelno == logging.INFO or record.name == "prefect.task_runs"
        return bool(raised or not (routine and record.pathname.startswith(prefects)))

    _filter_console(is_news)


def drop_engine_tracebacks() -> None:
    """A deployment's engine would follow each cancel or refusal with a traceback of its own."""

    def is_news(record: logging.LogRecord) -> bool:
        ours = record.exc_info and isinstance(record.exc_info[1], RelightError)
        return not (ours and "Engine execution exited" in record.getMessage())

    logging.getLogger("prefect.flow_runs").addFilter(is_news)


def _filter_console(shown: Callable[[logging.LogRecord], bool]) -> None:
    for logger in (logging.getLogger(), logging.getLogger("prefect")):
        for handler in logger.handlers:
            if type(handler).__name__ == "PrefectConsoleHandler":
                handler.addFilter(shown)
