"""Warns that a resume is not exact, and hashes values to find that out."""

import logging
from typing import Any

from relight.training import session
from relight.training.state.fingerprints import fingerprint


def warn(problem: str, *, by_rank: bool = False) -> None:
    """Warn that the resume is not exact: on rank 0, or with `by_rank` on any rank."""
    if by_rank or session.current().context.rank == 0:
        logging.getLogger("relight").warning("relight: this resume is not exact: %s", problem)


def digest(value: Any) -> int | None:
    """A hash that is the same for equal values in any process. None if there can be none."""
    try:
        return fingerprint(value)
    except Exception:  # pickling runs the value's own code, which may raise anything
        logging.getLogger(__name__).debug("A value cannot be compared", exc_info=True)
        return None
