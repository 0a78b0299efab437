"""Runs with a given history, for the policies to decide on."""

from datetime import UTC, datetime, timedelta
from typing import Any

from relight.errors import Error, Kind
from relight.run.attempt import Attempt
from relight.run.model import Run

START = datetime(2026, 1, 1, tzinfo=UTC)


def at(seconds: float) -> datetime:
    return START + timedelta(seconds=seconds)


def failed(kind: Kind = "exception", **fields: Any) -> dict[str, Any]:
    return {"outcome": "failed", "error": Error("Oops", "", kind, node="a"), **fields}


def run_of(*attempts: dict[str, Any], budgets_from: int = 1) -> Run:
    usual = {"workers": 2, "from_step": 0, "job_version": 1, "started_at": START, "ended_at": START}
    return Run(
        run_id="run",
        budgets_from=budgets_from,
        attempts=tuple(Attempt(number=n, **usual | a) for n, a in enumerate(attempts, 1)),
    )
