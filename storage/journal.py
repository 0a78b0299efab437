"""Writes and reads the journal, which holds what a run's trainers printed and reported.

Output and metrics are two streams of JSON lines, which the controller writes. Each stream is cut
into numbered files called segments, and each term has segments of its own.
"""

import json
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from relight import bounds
from relight.errors import StorageError, clip
from relight.run.events import Line, Point
from relight.storage import paths
from relight.storage.store import Store
from relight.storage.threads import in_order

logger = logging.getLogger(__name__)

Item = TypeVar("Item", Line, "StoredPoint")

_ENCODER = json.JSONEncoder(separators=(",", ":"), default=repr)
"""`json.dumps` would make an encoder for each row, which takes as long as encoding it."""
SEGMENT_BYTES = 256 * 2**10
BACKLOG_BYTES = 8 * 2**20
LAST_SEGMENTS = 8
MAX_LINE_CHARS = 64_000
NO_RANK = -1
"""The rank of a line that no trainer printed."""


class StoredPoint(msgspec.Struct, gc=False):
    """A `Point` that was read from the journal.

    The garbage collector does not track it, since with millions of points it would take most of the
    reading time.
    """

    attempt: int
    rank: int
    at: float
    step: int
    metrics: dict[str, Any]


_POINTS = msgspec.json.Decoder(StoredPoint)


class Journal:
    """Stores output and metrics from a background thread, so that callers never wait."""

    def __init__(self, run_store: Store, term: int) -> None:
        self._closing, self._wake = threading.Event(), threading.Event()
        store = run_store.within(bounds.JOURNAL_WRITE_S)
        self._lines = _Stream(store, paths.LINES, term, self._wake)
        self._points = _Stream(store, paths.POINTS, term, self._wake)
        self._interval_s = 1 if store.is_local else 2
        self._attempt = 0
        self._thread = threading.Thread(target=self._run, name="relight-journal", daemon=True)
        self._thread.start()

    def add_lines(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._attempt = line.attempt
            self._lines.add(_encode_line(line))

    def add_points(self, points: Iterable[Point]) -> None:
        for point in points:
            self._attempt = point.attempt
            self._points.add(_encode(point))

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(bounds.JOURNAL_CLOSE_S)
        if self._thread.is_alive():
            logger.warning(
                "The last output and metrics were not stored within %d s.", bounds.JOURNAL_CLOSE_S
            )

    def _run(self) -> None:
        last = False
        while not last:
            self._wake.wait(self._interval_s)
            self._wake.clear()
            last = self._closing.is_set()
            try:
                self._flush()
            except StorageError as error:
                if last:
                    logger.warning("The last output and metrics were not stored: %s", error)
                else:
                    logger.debug("Storing the output and metrics is tried again: %s", error)
                self._closing.wait(self._interval_s)

    def _flush(self) -> None:
        self._points.flush()
        self._lines.flush()
        for stream, what in ((self._lines, "lines of output"), (self._points, "reports")):
            if count := stream.take_dropped():
                text = f"[relight] {count} {what} were dropped: storage was down or too slow."
                self.add_lines([Line(self._attempt, NO_RANK, time.time(), text)])
                self._lines.flush()


class _Stream:
    """Writes one stream. S3 cannot append, so the last segment is rewritten until it is full."""

    def __init__(self, store: Store, folder: str, term: int, wake: threading.Event) -> None:
        self._store, self._folder, self._term, self._wake = store, folder, term, wake
        self._lock = threading.Lock()
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = self._dropped = 0
        self._segment = bytearray()
        self._number = self._written_bytes = 0

    def add(self, row: bytes) -> None:
        with self._lock:
            self._backlog.append(row)
            self._backlog_bytes += len(row)
            while self._backlog_bytes > BACKLOG_BYTES:
                self._backlog_bytes -= len(self._backlog.popleft())
                self._dropped += 1
        if self._backlog_bytes > SEGMENT_BYTES and not self._wake.is_set():
            self._wake.set()

    def take_dropped(self) -> int:
        with self._lock:
            dropped, self._dropped = self._dropped, 0
        return dropped

    def flush(self) -> None:
        """Write the backlog, up to a limit, so that a flood cannot starve the other stream."""
        for _ in range(2 * BACKLOG_BYTES // SEGMENT_BYTES):
            self._fill()
            if len(self._segment) > self._written_bytes:
                path = paths.segment(self._folder, self._term, self._number)
                self._store.write(path, bytes(self._segment), durable=False)
                self._written_bytes = len(self._segment)
            if len(self._segment) < SEGMENT_BYTES:
                return
            self._segment, self._number, self._written_bytes = bytearray(), self._number + 1, 0

    def _fill(self) -> None:
        with self._lock:
            # A long backlog goes into larger segments, so that slow requests can keep up with it.
            room = max(SEGMENT_BYTES, min(self._backlog_bytes, BACKLOG_BYTES // 4))
            while self._backlog and len(self._segment) < room:
                self._segment += (row := self._backlog.popleft())
                self._backlog_bytes -= len(row)


def read_lines(
    run_store: Store,
    *,
    rank: int | None = None,
    attempt: int | None = None,
    follow: Callable[[], bool] | None = None,
) -> Iterator[Line]:
    """Yield the run's output, oldest first, and wait for more while `follow()` is true."""
    finished, seen = "", dict[str, int]()
    while True:
        more = follow is not None and follow()
        names = _segments(run_store, paths.LINES, after=finished)
        for name, data in zip(names, _read(run_store, paths.LINES, names), strict=True):
            start = seen.get(name, 0)
            seen[name] = max(len(data), start)
            for line in _decode(Line, data[start:]):
                of_rank = rank in (None, line.rank) or line.rank == NO_RANK
                if of_rank and attempt in (None, line.attempt):
                    yield line
        if not more:
            return
        finished = names[-2] if len(names) > 1 else finished
        time.sleep(bounds.JOURNAL_FOLLOW_S)


def read_points(run_store: Store, *, max_segments: int | None = None) -> Iterator[StoredPoint]:
    """Yield the run's reports, oldest first.

    With `max_segments`, only that many segments are read. They are evenly spaced, and include the
    last one.
    """
    names = _segments(run_store, paths.POINTS)
    if max_segments is not None and len(names) > max_segments:
        stride = (len(names) - 1) / max(max_segments - 1, 1)
        names = [names[-1 - round(n * stride)] for n in reversed(range(max_segments))]
    yield from _points_in(run_store, names)


def read_last_points(run_store: Store) -> Iterator[StoredPoint]:
    """Yield the run's most recent reports, oldest first."""
    return _points_in(run_store, _segments(run_store, paths.POINTS)[-LAST_SEGMENTS:])


def _points_in(run_store: Store, names: list[str]) -> Iterator[StoredPoint]:
    for data in _read(run_store, paths.POINTS, names):
        try:
            points = _POINTS.decode_lines(data)
        except (ValueError, RecursionError):  # a NaN, which strict JSON forbids, or a torn row
            points = list(_decode(StoredPoint, data))
        yield from points


def _segments(store: Store, folder: str, after: str = "") -> list[str]:
    return [name for name in store.names(folder, after=after) if name.endswith(".jsonl")]


def _read(store: Store, folder: str, names: list[str]) -> Iterator[bytes]:
    return in_order(
        lambda name: store.read(f"{folder}/{name}") or b"", names, min(store.workers, 8)
    )


def _encode_line(line: Line) -> bytes:
    return _encode(Line(line.attempt, line.rank, line.at, clip(line.text, MAX_LINE_CHARS)))


def _encode(item: Line | Point) -> bytes:
    fields = {name: getattr(item, name) for name in item.__slots__}
    return _ENCODER.encode(fields).encode() + b"\n"


def _decode(kind: type[Item], data: bytes) -> Iterator[Item]:
    for row in data.splitlines():
        try:
            item = kind(**json.loads(row))
        except (ValueError, TypeError, RecursionError):  # a power cut can tear a segment
            logger.debug("A damaged row of the journal is left out: %.80r", row)
            continue
        yield item
