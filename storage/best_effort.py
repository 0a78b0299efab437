"""Runs a step whose failure must not fail the caller, such as a clean-up, and logs the failure."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from relight.errors import StorageError

logger = logging.getLogger(__name__)


@contextmanager
def best_effort(what: str, *, level: int = logging.DEBUG) -> Iterator[None]:
    """Catch a `StorageError` from the block, and log it as "Could not `what`".

    The default level suits a failure that relight repairs later, with no help from the user.
    """
    try:
        yield
    except StorageError as error:
        logger.log(level, "Could not %s: %s", what, error)
