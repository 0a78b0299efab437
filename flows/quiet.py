"""Keeps what Prefect says, and relight has said better, off the terminal."""

import logging

from relight.schema.errors import RelightError


def quieten_prefect() -> None:
    """The watcher has the terminal. Prefect's logs still go to its server."""
    logging.raiseExceptions = False  # or each batch of logs that is not taken prints an error
    for name in ("prefect._internal.concurrency", "EventsWorker", "APILogWorker"):
        logging.getLogger(name).addFilter(lambda record: False)
    for logger in (logging.getLogger(), logging.getLogger("prefect")):
        for handler in logger.handlers:
            if type(handler).__name__ == "PrefectConsoleHandler":
                handler.addFilter(lambda record: not record.name.startswith("prefect"))


def drop_engine_tracebacks() -> None:
    """A deployment's engine would follow each cancel or refusal with a traceback of its own."""

    def is_news(record: logging.LogRecord) -> bool:
        ours = record.exc_info and isinstance(record.exc_info[1], RelightError)
        return not (ours and "Engine execution exited" in record.getMessage())

    logging.getLogger("prefect.flow_runs").addFilter(is_news)
