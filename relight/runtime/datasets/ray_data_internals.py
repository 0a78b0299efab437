"""Every use of a private part of Ray Data. Importing this takes seconds, as Ray Data does.

`relight.dataset` returns one of the two iterators here, which also track their place in the data.
Ray has no public way to extend its iterators, or to shut a pipeline down from another thread.
"""

import functools
import inspect
import pickle
import threading
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import ray
import xxhash
from ray.data import DataContext, DataIterator
from ray.data._internal.arrow_ops import transform_pyarrow
from ray.data._internal.block_batching.interfaces import FinalizedData
from ray.data._internal.iterator.stream_split_iterator import StreamSplitDataIterator
from ray.data._internal.logical import operators
from ray.data.block import BlockAccessor
from ray.data.iterator import _IterableFromIterator

from relight.runtime.datasets import DatasetError, not_exact_once, warn_of_lost_batch
from relight.runtime.datasets.epoch import Share, Shuffle
from relight.runtime.datasets.passes import Item, Passes
from relight.runtime.datasets.reader import Reader
from relight.runtime.datasets.splitter import Request
from relight.training.session import Session

_READ_AHEAD = {"lightning", "pytorch_lightning", "accelerate", "transformers"}


class PlainIterator(StreamSplitDataIterator):
    """Ray's iterator over a dataset with no `id_column`, whose batches go through `passes`.

    It calls `meet` before each pass.
    """

    def __init__(
        self,
        original: StreamSplitDataIterator,
        passes: Passes,
        is_order_fixed: bool,
        meet: Callable[[], None],
    ) -> None:
        vars(self).update(vars(original))
        self._original, self._passes, self._meet = original, passes, meet
        self._is_order_fixed = is_order_fixed

    def iter_rows(self) -> Any:
        def rows() -> Iterator[Item]:
            for block in self._items(batch_size=None, batch_format=None):
                accessor: Any = BlockAccessor.for_block(block.data)
                for row in accessor.iter_rows(public_row_format=True):
                    yield Item(row, 1, block.digest)

        return self._loops(rows, self._is_order_fixed)

    def _iter_batches(self, **options: Any) -> Any:
        is_random = (
            options.get("local_shuffle_buffer_size") and options.get("local_shuffle_seed") is None
        )
        return self._loops(lambda: self._items(**options), self._is_order_fixed and not is_random)

    def _loops(self, items: Callable[[], Iterable[Item]], is_order_fixed: bool) -> Any:
        # The count would include what a framework has read ahead. A framework also finds its place
        # by itself, so the rows would be skipped twice.
        return _IterableFromIterator(
            lambda: self._passes.begin(items(), lambda: is_order_fixed and not _who_reads_ahead())
        )

    def _items(
        self,
        batch_format: str | None = "default",
        _collate_fn: Callable[[Any], Any] | None = None,
        _finalize_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> Any:
        """Return Ray's batches as `Item`s, which are made while the rows are still a block."""

        def collate(block: Any) -> Item:
            batch = BlockAccessor.for_block(block).to_batch_format(batch_format)
            data = _collate_fn(batch) if _collate_fn else batch
            return Item(data, len(block), functools.partial(_digest, block))

        def finalize(item: Item) -> FinalizedData:
            batch = _finalize_fn(item.data) if _finalize_fn else FinalizedData(item.data)
            return FinalizedData(item._replace(data=batch.data), batch.on_consume)

        return super()._iter_batches(
            batch_format=None, _collate_fn=collate, _finalize_fn=finalize, **options
        )

    def _to_ref_bundle_iterator(self) -> Any:
        self._meet()
        return super()._to_ref_bundle_iterator()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as Ray's original iterator, so that this one can be passed to a Ray task."""
        return ray.cloudpickle.loads, (ray.cloudpickle.dumps(self._original),)


class ResumingIterator(DataIterator):
    """This rank's rows of a dataset with an `id_column`.

    Ray builds all of its `iter_..._batches` methods on `_iter_batches`.
    """

    def __init__(
        self,
        name: str,
        splitter: Any,
        epoch: int,
        session: Session,
        meet: Callable[[], None],
        reporting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._name, self._splitter, self._meet, self._reporting = name, splitter, meet, reporting
        self._rank = session.context.rank
        self._reader = Reader(name, self._rank, epoch, self._fetch, session.heartbeat)

    @property
    def epoch(self) -> int:
        """The epoch of the running loop, or of the next loop if none runs. Epochs count from 0."""
        return self._reader.position.epoch

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch, for Ray Train code that saves this. A resume does not rely on it."""
        return {"epoch_idx": self.epoch}

    def warn_if_in_pass(self) -> None:
        if self._reader.position.rows:
            warn_of_lost_batch(self._name)

    def record(self, sharded_save: Hashable | None) -> dict[str, bytes]:
        """Return this rank's files of the dataset's record.

        `sharded_save` identifies a sharded save, and is None for a save that rank 0 takes alone.
        """
        position = self._reader.position
        if sharded_save is None:
            return dict(ray.get(self._splitter.record_for_all.remote(position)))
        return dict(ray.get(self._splitter.record_part.remote(sharded_save, self._rank, position)))

    def iter_rows(self) -> Any:
        def rows_of(table: pa.Table) -> Any:
            return BlockAccessor.for_block(table).iter_rows(public_row_format=True)

        return self._passes(lambda: self._reader.rows(rows_of))

    def _iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        _collate_fn: Callable[[Any], Any] | None = None,
        _finalize_fn: Callable[[Any], Any] | None = None,
    ) -> Any:
        def prepare(tables: list[pa.Table]) -> Any:
            batch = BlockAccessor.for_block(_joined(tables)).to_batch_format(batch_format)
            batch = _collate_fn(batch) if _collate_fn else batch
            return _finalize_fn(batch) if _finalize_fn else FinalizedData(batch)

        buffer = local_shuffle_buffer_size
        shuffle = Shuffle(buffer, local_shuffle_seed) if buffer else None

        def loop() -> Iterator[Any]:
            batches = self._reader.batches(
                prepare, batch_size, drop_last=drop_last, shuffle=shuffle, prefetch=prefetch_batches
            )
            return map(_handed_over, batches)

        return self._passes(loop)

    def _passes(self, loop: Callable[[], Iterator[Any]]) -> Any:
        def start(items: Iterator[Any]) -> Iterator[Any]:
            if reader := _who_reads_ahead():
                not_exact_once(
                    f"dataset {self._name!r} is read by {reader}, which may take batches that it "
                    "does not train on before a save or after a resume. They count as consumed. "
                    f"Read it in a loop of your own, or take out datasets.{self._name}.id_column."
                )
            self._meet()
            with self._reporting():
                yield from items

        return _IterableFromIterator(lambda: start(loop()))

    def _fetch(self, request: Request) -> tuple[Share, pa.Table | None]:
        share: Share = ray.get(self._splitter.next_share.remote(request))
        if not share.pieces:
            return share, None
        handles, numbers = zip(*share.pieces, strict=True)
        table = _joined(list(map(_rows, ray.get(list(handles)), numbers)))
        if share.order is not None and len(table):
            table = BlockAccessor.for_block(table).take(share.order)
        return share, table

    def get_context(self) -> DataContext:
        return DataContext.get_current()

    def _to_ref_bundle_iterator(self) -> NoReturn:
        self._refuse("materialize()")

    def stats(self) -> NoReturn:
        self._refuse("stats()")

    def schema(self) -> NoReturn:
        self._refuse("schema()")

    def __reduce__(self) -> NoReturn:
        self._refuse("reading in another process")

    def _refuse(self, what: str) -> NoReturn:
        raise DatasetError(
            f"Dataset {self._name!r} has an id_column, and so does not offer {what}. "
            "Do without that, or take id_column out of the job."
        )


def fix_order(dataset: Any) -> bool:
    """Have the pipeline keep its blocks in order and return True, unless it shuffles them anew."""
    if any(map(_shuffles_anew, dataset._logical_plan.dag.post_order_iter())):
        return False
    dataset.context.execution_options.preserve_order = True
    return True


def _shuffles_anew(operator: Any) -> bool:
    """Return whether an operator's order differs between attempts, or between their passes."""
    if isinstance(operator, operators.Join | operators.Aggregate):
        return True  # Their partitions are filled in the order in which blocks arrive.
    if isinstance(operator, operators.ListFiles):
        shuffle = operator.shuffle_config_factory()
    elif isinstance(operator, operators.Read):
        shuffle = getattr(operator.datasource, "_shuffle", None)
    else:
        shuffle = getattr(operator, "seed_config", None)
    if shuffle is None:
        return False
    return getattr(shuffle, "seed", None) is None or bool(shuffle.reseed_after_execution)


def split_coordinator(iterator: Any) -> Any:
    """Return the actor behind `streaming_split`, whose `shutdown_executor` the feeder calls."""
    return iterator._coord_actor


class Pipeline:
    """Runs a dataset in this process, in a way that another thread can shut down."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._executor: Any = None
        type(dataset.context)._set_current(dataset.context.copy())

    def blocks(self) -> Iterator[Any]:
        """Make one pass over the dataset, and yield a reference to each block that has rows."""
        self._executor = executor = self._dataset._create_executor()
        bundles = self._dataset._build_bundle_iterator(executor)
        executor.set_external_consumer_bytes(0)  # or it would not wait for a slow reader
        for bundle in bundles:
            yield from (block.ref for block in bundle.blocks if block.metadata.num_rows != 0)

    def shut_down(self) -> None:
        if self._executor:
            self._executor.shutdown(force=False)


def _who_reads_ahead() -> str | None:
    """Name the caller, if it is known to ask for batches before the step that trains on them."""
    if threading.current_thread() is not threading.main_thread():
        return "a background thread"
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return min(_READ_AHEAD & {module.partition(".")[0] for module in modules}, default=None)


def _digest(block: Any) -> str:
    """Hash a block's values. Its buffers would not do, since they hold other rows and padding."""
    digest = xxhash.xxh3_64()
    columns: Any = BlockAccessor.for_block(block).to_numpy()
    for column in columns.values():
        for value in column if column.dtype == object else [column]:
            is_plain = isinstance(value, np.ndarray) and value.dtype != object
            digest.update(value.tobytes() if is_plain else pickle.dumps(value))
    return digest.hexdigest()


def _handed_over(batch: FinalizedData) -> Any:
    if batch.on_consume:
        batch.on_consume()  # makes the loop's CUDA stream wait for the copy to the device
    return batch.data


def _rows(block: Any, numbers: Any) -> pa.Table:
    """Return the block's rows at these rising indices, without a copy if they are contiguous."""
    accessor, count = BlockAccessor.for_block(block), len(numbers)
    first = int(numbers[0]) if count else 0
    has_gaps = count and numbers[-1] - first >= count
    rows = accessor.take(numbers) if has_gaps else accessor.slice(first, first + count, False)
    return BlockAccessor.for_block(rows).to_arrow()


def _joined(tables: list[pa.Table]) -> pa.Table:
    """Join tables with Ray's `concat`, since Arrow's refuses differing types or tensor shapes."""
    if len(tables) == 1:
        return tables[0]
    return transform_pyarrow.concat(tables, promote_types=True, preserve_order=True)
