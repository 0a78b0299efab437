"""The exceptions that relight raises, and `Error`, the form in which any error travels."""

from __future__ import annotations

import re
import traceback
from dataclasses import astuple, dataclass
from typing import Any, Literal

from relight.gate import conceal

MAX_MESSAGE_CHARS = 4_000
MAX_TRACEBACK_CHARS = 32_000


class RelightError(Exception):
    """An error whose message says all that a person needs: it is shown without a traceback."""


class Refused(RelightError):
    """A request was turned down before it changed anything."""


class JobError(Refused):
    """The job cannot be run as written."""


class RunNotFound(Refused):
    """The storage holds no run with this id."""


class RunIsLive(Refused):
    """Another process owns the run."""


class StorageError(RelightError):
    """Storage failed for good, or for longer than its deadline."""


class StartFailed(RelightError):
    """The workers could not be had, or could not start."""


class ClusterLost(RelightError):
    """Ray's head, or the raylet through which the controller had joined it, is gone."""


class CheckpointDamaged(RelightError):
    """Storage answered, and a checkpoint's files are not what was committed."""


class Replaced(RelightError):
    """Another owner has claimed the run, so this one must stop."""


class ControllerError(RelightError):
    """A mistake in what the trainers handed over, or an exception in a callback."""


class CheckpointMismatch(RelightError):
    """A checkpoint does not fit the objects that it is loaded into. Never retried."""


class DeviceFailed(RelightError):
    """The GPU failed under relight's own work, so no code of the user's is the cause."""


class Diverged(RelightError):
    """The weights or the optimizer's state are no longer finite. Retried only to replay it."""


class ReplicasDiffer(RelightError):
    """Ranks that must hold the same numbers do not, and no majority says who is right."""


class ReplicaCorrupted(ReplicasDiffer):
    """This rank's numbers differ from those of most others."""


class PeerCorrupted(RelightError):
    """Raised on healthy ranks when another rank's weights are corrupt."""


Kind = Literal[
    "lost",  # a node or a worker went away
    "exit",  # a trainer exited, or was killed
    "exception",  # the user's code raised
    "final",  # the same, where a retry cannot help: a typo, a mismatch, divergence
    "collective",  # a peer's failure broke this rank's collective
    "stall",  # no rank made a relight call for too long
    "controller",  # a ControllerError
    "storage",  # a save or a restore could not reach storage
    "damage",  # the checkpoint to restore turned out to be damaged
    "start",  # the workers could not be had or started
    "owner",  # the owner died or was replaced
    "bug",  # relight's own fault
]


@dataclass(frozen=True, slots=True)
class Error:
    """An error as plain data, since an exception may not survive pickling."""

    type: str
    message: str
    kind: Kind = "exception"
    rank: int | None = None
    node: str | None = None
    traceback: str | None = None
    bases: tuple[str, ...] = ()
    """The exception's classes, short and qualified, for `failure.fatal` to match."""
    in_warm_start: bool = False
    """Whether it came while a trainer with preloaded libraries was still setting up."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", conceal(self.message))
        object.__setattr__(self, "traceback", self.traceback and conceal(self.traceback))

    def __reduce__(self) -> tuple[Any, ...]:
        """It is made anew in each process that receives it, since that may know more secrets."""
        return Error, astuple(self)

    @classmethod
    def of(cls, exception: BaseException, kind: Kind = "exception") -> Error:
        classes = type(exception).__mro__[:-1]
        try:
            message = str(exception)
        except Exception:
            message = "(the exception's __str__ failed)"
        return cls(
            type=type(exception).__name__,
            message=clip(message, MAX_MESSAGE_CHARS),
            kind=kind,
            traceback=clip("".join(traceback.format_exception(exception)), MAX_TRACEBACK_CHARS),
            bases=tuple(n for c in classes for n in (c.__name__, f"{c.__module__}.{c.__name__}")),
        )

    def __str__(self) -> str:
        where = "" if self.rank is None else f" on rank {self.rank}"
        return f"{self.type}{where}: {self.message}"


def clip(text: str, limit: int) -> str:
    """Cut the middle out of a long text, and escape what UTF-8 cannot hold."""
    if len(text) > limit:
        # The word at each side of the cut goes too, since half a secret would pass the gate.
        head = re.sub(r"^\S{1,200}", "", text[: limit // 2][::-1])[::-1]
        tail = re.sub(r"^\S{1,200}", "", text[-(limit // 2) :])
        text = f"{head}\n[... cut ...]\n{tail}"
    return text.encode(errors="backslashreplace").decode()
