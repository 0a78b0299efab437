"""Formats runs and their metrics for `--json`, as strict JSON: NaN and infinity become strings."""

import json
import math
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from relight.run.model import Run

_FILE_LISTS: Any = {
    "checkpoints": {"__all__": {"files"}},
    "set_aside": {"__all__": {"commit": {"files"}}},
}


def as_json(runs: Run | Sequence[Run]) -> str:
    return dumps(_fields(runs) if isinstance(runs, Run) else [_fields(run) for run in runs])


def dumps(value: Any, indent: int | None = 2) -> str:
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except (ValueError, TypeError):  # `_strict` is slow on long curves, so it is only a fallback.
        return json.dumps(_strict(value), indent=indent, allow_nan=False)


def _fields(run: Run) -> Any:
    return run.model_dump(exclude=_FILE_LISTS)


def _strict(value: Any) -> Any:
    match value:
        case dict():
            return {key: _strict(inner) for key, inner in value.items()}
        case list() | tuple():
            return [_strict(inner) for inner in value]
        case datetime():
            return value.isoformat()
        case float() if not math.isfinite(value):
            return json.dumps(value)  # "NaN" or "Infinity", which both float() and Number() read
        case _:
            return value
