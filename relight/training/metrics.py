"""Converts the metrics and steps that a program reports into JSON values, and limits their size."""

import functools
import logging
import numbers
import operator
from collections.abc import Mapping
from typing import Any

from relight.bounds import MAX_STEP
from relight.errors import clip
from relight.training.cuda import Readback

MAX_DEPTH = 16
MAX_VALUES = 10_000
MAX_TEXT_CHARS = 100_000


def plain_step(step: Any) -> int:
    try:
        if not isinstance(step, bool) and 0 <= operator.index(step) <= MAX_STEP:
            return operator.index(step)
    except TypeError:
        pass
    raise ValueError(f"step should be a whole number from 0 up, not {step!r:.40}.")


def plain_metrics(metrics: object, readback: Readback | None = None) -> dict[str, Any]:
    """Return a copy that holds only built-in types, or raise a ValueError that names the bad key.

    With a `readback`, each GPU tensor is replaced by a host copy that is still in flight. Call this
    again on the result once the readback has finished.
    """
    values = 0

    def plain(value: Any, key: str, depth: int) -> Any:
        nonlocal values
        values += 1
        if depth > MAX_DEPTH or values > MAX_VALUES:
            raise ValueError(
                f"metric {key!r:.80} is too large: metrics hold at most {MAX_VALUES} values, "
                f"{MAX_DEPTH} levels deep. Save large results in a checkpoint."
            )
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, str):
            return clip(value, MAX_TEXT_CHARS)
        if isinstance(value, Mapping):
            prefix = f"{key}/" if key else ""
            return {_key(k): plain(v, f"{prefix}{k}", depth + 1) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, f"{key}[{i}]", depth + 1) for i, item in enumerate(value)]
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        shape = getattr(value, "shape", None)
        if isinstance(shape, tuple) and all(n == 1 for n in shape) and hasattr(value, "item"):
            if readback and getattr(value, "is_cuda", False) and not value.is_complex():
                return readback.start(value)
            return plain(value.item(), key, depth + 1)
        of_shape = f" of shape {tuple(shape)}" if isinstance(shape, tuple) else ""
        raise ValueError(
            f"metric {key!r} is of type {type(value).__name__}{of_shape}, which is not JSON. "
            "Report a number, a text, or a list or dict of those."
        )

    if not isinstance(metrics, Mapping):
        raise ValueError(f"metrics should be a dict, not {type(metrics).__name__}.")
    result: dict[str, Any] = plain(metrics, "", 0)
    return result


def reportable(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics that can be JSON, and warn about the others, which are left out.

    This is for code that was written for another runner, where any value may be reported.
    """
    result: dict[str, Any] = {}
    for key, value in metrics.items():
        try:
            result |= plain_metrics({key: value})
        except ValueError:
            _warn_left_out(key)
    return result


@functools.cache
def _warn_left_out(key: str) -> None:
    logging.getLogger("relight").warning("relight: metric %r is not JSON, so it is left out.", key)


def _key(key: object) -> str:
    if not isinstance(key, str | int):
        raise ValueError(f"metric key {key!r:.80} is of type {type(key).__name__}: use a text.")
    return clip(str(key), 1_000)
