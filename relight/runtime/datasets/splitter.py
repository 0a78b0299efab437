"""Splits a dataset that has an `id_column` for one attempt, and makes its record for each save.

It runs in `splitter_actor.py`, where each rank's `Reader` asks it for shares of the rows.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from relight.runtime.datasets import DatasetError, record
from relight.runtime.datasets.epoch import BadIds, Block, Epoch, Share, Shuffle
from relight.runtime.datasets.keys import KeySet


class Position(NamedTuple):
    """How far a rank's loop has come."""

    epoch: int
    rows: int = 0
    """How many rows the loop has been handed in this epoch, during this attempt."""


class Request(NamedTuple):
    rank: int
    epoch: int
    batch_size: int | None
    shuffle: Shuffle | None


class Splitter:
    """Shares out a dataset, on any thread. A save never waits for the pipeline or another rank."""

    def __init__(
        self, name: str, id_column: str, ranks: int, read: Callable[[], Iterator[Block]]
    ) -> None:
        """`read` is a generator function that makes one pass over the dataset."""
        self._name, self._id_column, self._ranks, self._read = name, id_column, ranks, read
        self._epochs: dict[int, Epoch] = {}
        self._requests: dict[int, Request] = {}
        self._saves: dict[Hashable, dict[int, Position]] = {}
        self._lock = threading.Lock()
        self._is_resumed = threading.Event()

    def resume(self, consumed: record.Consumed) -> None:
        """Set the rows to skip, which a checkpoint lists. No rank gets a share before this call."""
        for number, files in consumed.items():
            skip = KeySet.from_parquet(files)
            self._epochs[number] = Epoch(number, self._read(), self._ranks, skip)
        self._is_resumed.set()

    def next_share(self, request: Request) -> Share:
        self._is_resumed.wait()
        with self._lock:
            self._requests[request.rank] = request
            if (number := request.epoch) not in self._epochs:
                self._epochs[number] = Epoch(number, self._read(), self._ranks, KeySet())
            self._forget_finished_epochs()
            epoch = self._epochs[number]
        try:
            return epoch.next_share(request.rank, request.shuffle)
        except BadIds as problem:
            raise DatasetError(
                f"The id_column {self._id_column!r} of dataset {self._name!r} {problem}. "
                "Name a column in which each row has a whole number or a text of its own."
            ) from None

    def record_for_all(self, position: Position) -> dict[str, bytes]:
        """Return the files for a save by rank 0 alone, assuming that all ranks are at its place."""
        with self._lock:
            sizes = {r.batch_size for r in self._requests.values() if r.epoch == position.epoch}
            if position.rows and len(sizes) > 1:
                raise DatasetError(
                    f"The ranks read dataset {self._name!r} with different batch sizes, so rank 0 "
                    "cannot tell what the others have consumed. Save with sharded=True."
                )
            return self._record([position] * self._ranks)

    def record_part(self, save: Hashable, rank: int, position: Position) -> dict[str, bytes]:
        """Note a rank's place in a sharded save. Only the last rank to call gets the files."""
        with self._lock:
            positions = self._saves.setdefault(save, {})
            positions[rank] = position
            if len(positions) < self._ranks:
                return {}
            # Forget finished saves except this one, which a rank may retry if its writer raises.
            self._saves = {
                key: others
                for key, others in self._saves.items()
                if key == save or len(others) < self._ranks
            }
            return self._record([positions[rank] for rank in range(self._ranks)])

    def _record(self, positions: Sequence[Position]) -> dict[str, bytes]:
        first = min(positions).epoch
        consumed = {
            number: epoch.consumed([_rows_in(number, each) for each in positions]).to_parquet()
            for number, epoch in self._epochs.items()
            if number >= first
        }
        return record.files(self._name, record.Progress(self._id_column, first), consumed)

    def _forget_finished_epochs(self) -> None:
        if len(self._requests) == self._ranks:
            saving = [save for save in self._saves.values() if len(save) < self._ranks]
            first = min(
                [request.epoch for request in self._requests.values()]
                + [position.epoch for save in saving for position in save.values()]
            )
            self._epochs = {n: epoch for n, epoch in self._epochs.items() if n >= first}


def _rows_in(epoch: int, position: Position) -> int | None:
    if position.epoch == epoch:
        return position.rows
    return None if position.epoch > epoch else 0
