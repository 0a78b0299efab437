"""What a kind of storage must provide. Each call is one try: `Store` adds retries and deadlines."""

import errno
import math
import re
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from typing import TypeVar

from relight.storage.threads import spawn

T = TypeVar("T")

PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_TEMPORARY = re.compile(r"\.[0-9a-f]{32}\.tmp$")


def temporary(path: str) -> str:
    return f"{path}.{uuid.uuid4().hex}.tmp"


def is_temporary(path: str) -> bool:
    return _TEMPORARY.search(path) is not None


def without_temporary(path: str) -> str:
    return _TEMPORARY.sub("", path)


def prefix_of(folder: str) -> str:
    """What the names in a bucket's folder begin with."""
    return f"{folder}/" if folder else ""


def is_out_of_space(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True, slots=True)
class Parts:
    """A large file on its way to storage. Each call may be repeated."""

    put: Callable[[int, int, bytes], None]
    """Takes the part's number (from 0), its offset and its bytes."""
    finish: Callable[[], None]
    abort: Callable[[], None]


@dataclass(slots=True)
class Try:
    """The bounds of one try of a call, and what the backend saw of it."""

    limit_s: float
    """How long it may show no progress."""
    abandoned: Callable[[], bool]
    """Once this holds, progress earns no more time."""
    moving_s: float = 0
    """How long its bytes were moving, if the backend can tell."""


class Backend(ABC):
    """Paths are whole: from the file system's root, or from the bucket's."""

    workers = 8
    """How many calls are worth running at once."""
    files_per_delete = 32
    """How many files `remove` is given at once. They share one time limit and each retry."""
    parts_in_order = False
    cancels_hung_calls = False
    """Whether `bounded` really ends a call, so that another try cannot run beside it."""
    may_be_atomic = True
    refusal: str | None = None
    """Why no run can be kept here, if that is known without a request."""
    probe_rounds = 1
    """How many races `create` must get right before it is trusted."""
    warned_at = -math.inf
    """When a store on this connection last said that it is failing."""

    @abstractmethod
    def read(self, path: str, offset: int, limit: int) -> bytes | None:
        """Up to `limit` bytes from `offset` on, or None if there is no such file."""

    @abstractmethod
    def write(self, path: str, data: bytes, durable: bool) -> None:
        """Replace the file, atomically."""

    def renew(self, path: str, data: bytes) -> None:
        """Replace a small file that is rewritten often, if possible on a full disk too."""
        self.write(path, data, False)

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool:
        """Write the file if it is absent, atomically."""

    @abstractmethod
    def begin(self, path: str, size_bytes: int) -> Parts: ...

    @abstractmethod
    def names(self, folder: str, after: str) -> list[str]:
        """The files and folders directly in `folder`. May leave out those up to `after`."""

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """Every file under `folder`, by its relative path."""

    @abstractmethod
    def remove(self, paths: Sequence[str]) -> None:
        """Delete those of the files that exist."""

    def abort_uploads(self, folder: str, only: Callable[[str], bool]) -> None:
        """Drop unfinished uploads that no listing of files shows. Most backends have none."""
        return

    def bounded(self, call: Callable[[], T], this_try: Try) -> T:
        running = spawn(call)
        if not wait([running], this_try.limit_s).done:
            raise TimeoutError("no answer")
        return running.result()

    def is_passing(self, error: Exception) -> bool:
        return isinstance(error, ConnectionError | TimeoutError)

    def is_full(self, error: Exception) -> bool:
        return is_out_of_space(error)

    def explain(self, error: Exception) -> str:
        """The cause and, if it is known, the fix."""
        return f"{type(error).__name__}: {error}"


class Bucket(Backend):
    """A cloud's object store. Each request bounds itself, by the try that its thread is in."""

    workers = 32
    cancels_hung_calls = True

    def __init__(self) -> None:
        self._thread = threading.local()

    def bounded(self, call: Callable[[], T], this_try: Try) -> T:
        self._thread.this_try = this_try
        return call()
