"""Warns that a resume is not exact, and hashes values so that other modules can compare them."""

import logging
from typing import Any

from relight.integrations.restores import not_exact_on_this_rank
from relight.training.session import not_exact
from relight.training.state.fingerprints import fingerprint


def warn(problem: str, *, by_rank: bool = False) -> None:
    """Warn that the resume is not exact. Set `by_rank` if other ranks may not see the problem."""
    say = not_exact_on_this_rank if by_rank else not_exact
    say(f"this resume is not exact: {problem}")


def digest(value: Any) -> int | None:
    """Return a hash that is equal for equal values in any process, or None if hashing fails."""
    try:
        return fingerprint(value)
    except Exception:  # pickling runs the value's own code, which may raise anything
        logging.getLogger(__name__).debug("A value cannot be compared", exc_info=True)
        return None
