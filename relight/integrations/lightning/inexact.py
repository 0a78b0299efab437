"""Warns that a resume is not exact, and hashes values to find that out."""

import logging
from typing import Any

from relight.integrations.restores import not_exact_on_this_rank
from relight.training.session import not_exact
from relight.training.state.fingerprints import fingerprint


def warn(problem: str, *, by_rank: bool = False) -> None:
    """Say that the resume is not exact. `by_rank` is for what only this rank may see."""
    say = not_exact_on_this_rank if by_rank else not_exact
    say(f"this resume is not exact: {problem}")


def digest(value: Any) -> int | None:
    """A hash that is the same for equal values in any process. None if there can be none."""
    try:
        return fingerprint(value)
    except Exception:  # pickling runs the value's own code, which may raise anything
        logging.getLogger(__name__).debug("A value cannot be compared", exc_info=True)
        return None
