"""One pass over a dataset: checks its ids, skips the consumed rows, and shares out the rest.

Ray's `streaming_split` cannot serve here. It drops the rows that do not divide evenly, and only
the rank that got a row knows of it, which leaves rank 0 unable to save for the others.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from numpy.typing import NDArray

from relight.runtime.datasets.keys import Keys, KeySet, keys_of


class BadIds(Exception):
    """The id column is unusable. The message completes a sentence whose subject is that column."""


class Block(NamedTuple):
    handle: Any
    """The reference by which a rank fetches the rows. They never pass through the splitter."""
    ids: pa.ChunkedArray


class Shuffle(NamedTuple):
    """The settings of Ray's local shuffle. The splitter applies it, to know every rank's order."""

    rows: int
    seed: int | None


@dataclass(frozen=True, slots=True)
class Share:
    """A rank's next rows. All ranks get equally many, except for an extra row at an epoch's end."""

    pieces: Sequence[tuple[Any, NDArray[np.intp]]] = ()
    """The handles of blocks, each with the numbers of the rows to take from it, in rising order."""
    order: NDArray[np.intp] | None = None
    """The permutation to apply to the rows of all the pieces, if they are shuffled."""
    is_last: bool = False
    is_uneven: bool = False
    """Whether some ranks have an extra row."""
    has_extra_row: bool = False
    unmet_ids: int = 0
    """How many of the ids to skip were not in the dataset. Only the last share sets this."""


class _Rows(NamedTuple):
    handle: Any
    numbers: NDArray[np.intp]
    keys: Keys

    def part(self, which: slice) -> "_Rows":
        return _Rows(self.handle, self.numbers[which], self.keys[which])


class Epoch:
    def __init__(self, number: int, blocks: Iterator[Block], ranks: int, skip: KeySet) -> None:
        self._number, self._blocks, self._ranks, self._skip = number, blocks, ranks, skip
        self._seen, self._unmet = KeySet(), len(skip)
        self._held: deque[_Rows] = deque()
        self._shares: list[deque[Share]] = [deque() for _ in range(ranks)]
        self._given: list[list[pa.Array]] = [[] for _ in range(ranks)]
        """Each rank's keys, in the order in which its loop meets them."""
        self._consumed, self._counted = skip, [0] * ranks
        self._reading = threading.Lock()
        self._failure: Exception | None = None

    def next_share(self, rank: int, shuffle: Shuffle | None) -> Share:
        """Return the rank's next share, after reading at most one more block for each rank.

        The share is therefore empty while consumed rows are being skipped.
        """
        if not self._shares[rank]:
            with self._reading:
                if self._failure:  # or the broken stream would look like one that has ended
                    raise self._failure
                try:
                    if not self._shares[rank]:
                        self._share_out(shuffle)
                except Exception as failure:
                    self._failure = failure
                    raise
        return self._shares[rank].popleft()

    def consumed(self, counts: Sequence[int | None]) -> KeySet:
        """Return the skipped keys, plus the first `counts[rank]` keys of each rank (None: all)."""
        given = [pa.chunked_array(list(keys), pa.int64()) for keys in self._given]
        ends = [len(keys[:count]) for keys, count in zip(given, counts, strict=True)]
        if any(end < start for start, end in zip(self._counted, ends, strict=True)):
            self._consumed, self._counted = self._skip, [0] * self._ranks
        new = [k[a:b].to_numpy() for k, a, b in zip(given, self._counted, ends, strict=True)]
        self._consumed, self._counted = self._consumed.plus(np.concatenate(new)), ends
        return self._consumed

    def _share_out(self, shuffle: Shuffle | None) -> None:
        blocks = list(itertools.islice(self._blocks, self._ranks))
        self._held.extend(rows for rows in map(self._unconsumed, blocks) if len(rows.keys))
        is_last = len(blocks) < self._ranks
        sizes = [len(rows.keys) for rows in self._held]
        if is_last:
            each, extra = divmod(sum(sizes), self._ranks)
        else:
            # Hold back enough blocks to give each rank a row in its last share, so that an extra
            # row never comes alone.
            waiting = (n for n in itertools.accumulate(reversed(sizes)) if n >= self._ranks)
            each, extra = (sum(sizes) - next(waiting, sum(sizes))) // self._ranks, 0
            if shuffle and each < shuffle.rows:
                each = 0
        # A rank that gets no row still needs the columns, which an empty slice keeps.
        no_rows = [self._held[0].part(slice(0))] if extra else []
        unmet = self._unmet if is_last else 0
        shares = []
        for rank in range(self._ranks):
            taken = self._take(each + (rank < extra)) or no_rows
            order = None
            if taken:
                keys = np.concatenate([rows.keys for rows in taken])
                if shuffle:
                    order = self._generator(shuffle.seed, rank).permutation(len(keys))
                self._given[rank].append(pa.array(keys if order is None else keys[order]))
            pieces = [(rows.handle, rows.numbers) for rows in taken]
            shares.append(Share(pieces, order, is_last, extra > 0, rank < extra, unmet))
        # Publish the shares only after recording every rank's keys, since rank 0 may save for all
        # ranks as soon as it has its share.
        for queue, share in zip(self._shares, shares, strict=True):
            queue.append(share)

    def _unconsumed(self, block: Block) -> _Rows:
        try:
            keys = keys_of(block.ids)
        except ValueError as problem:
            raise BadIds(str(problem)) from None
        order = keys.argsort()
        rising = keys[order]
        repeated = self._seen.holds(rising)
        repeated[1:] |= rising[1:] == rising[:-1]
        if repeated.any():
            value = block.ids[int(order[repeated.argmax()])].as_py()
            raise BadIds(f"holds {value!r:.200} more than once")
        self._seen = self._seen.plus(rising)
        numbers = np.sort(order[~self._skip.holds(rising)])
        self._unmet -= len(keys) - len(numbers)
        return _Rows(block.handle, numbers, keys[numbers])

    def _take(self, count: int) -> list[_Rows]:
        taken = []
        while count:
            rows = self._held.popleft()
            if len(rows.keys) > count:
                self._held.appendleft(rows.part(slice(count, None)))
            taken.append(rows.part(slice(count)))
            count -= len(taken[-1].keys)
        return taken

    def _generator(self, seed: int | None, rank: int) -> np.random.Generator:
        place = self._number, rank, len(self._given[rank])
        return np.random.default_rng(None if seed is None else (seed, *place))
