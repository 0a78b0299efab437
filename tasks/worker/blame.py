"""Describes what went wrong in the user's code as plain data."""

import importlib
import re
import signal
from pathlib import Path

from relight.schema.errors import CheckpointMismatch, ControllerError, Diverged, Error, Kind

_OURS = (str(Path(__file__).parent), importlib.__file__, "<frozen ")
_TYPOS = (ImportError, SyntaxError, NameError, AttributeError, TypeError)
_BROKEN_PEER = re.compile(
    r"(gloo|nccl).*(closed by|reset by peer|broken pipe|read error|timed out|connectfullmesh"
    r"|connection refused|remote process exit|communicator was aborted)",
    re.IGNORECASE | re.DOTALL,
)


def describe(exception: BaseException, *, loading: bool = False) -> Error:
    """The exception, with a traceback that starts in the user's code."""
    frames = exception.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OURS):
        frames = frames.tb_next
    error = Error.of(exception.with_traceback(frames))
    return Error.of(exception, _kind(exception, error, loading))


def describe_exit(code: int, last_output: str) -> Error:
    output = f"Its last output:\n{last_output}" if last_output else None
    if code >= 0:
        return Error("TrainerExited", f"exited with code {code}", "exit", traceback=output)
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    hint = " (if nobody sent it, the node may be out of memory)" if name == "SIGKILL" else ""
    return Error("TrainerKilled", f"killed by {name}{hint}", "exit", traceback=output)


def _kind(exception: BaseException, error: Error, loading: bool) -> Kind:
    if isinstance(exception, ControllerError):
        return "controller"
    if isinstance(exception, CheckpointMismatch | Diverged):
        return "final"
    if loading and isinstance(exception, _TYPOS):
        return "final"
    if error.type in ("DistNetworkError", "DistStoreError"):
        return "collective"
    if isinstance(exception, RuntimeError) and _BROKEN_PEER.search(error.message):
        return "collective"
    return "exception"
