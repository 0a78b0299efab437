"""A trainer's datasets: opens them where the checkpoint left them, and adds their place to saves.

Ray and Ray Data are imported only on use, since the controller and workers import this module too.
"""

import functools
import io
import os
import pickle
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from relight.errors import Error
from relight.runtime.datasets import DatasetError, DatasetShard, not_exact_once, record, warn_once
from relight.runtime.datasets.passes import Passes
from relight.runtime.trainer.session import Datasets, TrainerSession
from relight.training.session import Checkpoint, Writer


class TrainerDatasets(Datasets):
    def __init__(
        self,
        shards: Mapping[str, DatasetShard],
        session: TrainerSession,
        meet: Callable[[str], None],
        fail: Callable[[Error], None],
    ) -> None:
        """`meet` waits until every rank is about to read the named dataset.

        `fail` ends the attempt with an error, even if the user's code catches the exception.
        """
        self.names = tuple(shards)
        self._session, self._shards, self._meet, self._fail = session, shards, meet, fail
        self._with_ids = [name for name, shard in shards.items() if shard.id_column]
        self._iterators: dict[str, Any] = {}
        self._passes: dict[str, Passes] = {}
        self._sharded_saves = Counter[int]()
        self._has_begun_steps = False
        self._opening = threading.Lock()

    def open(self, name: str) -> Any:
        with self._opening, self._reporting():
            if name not in self._iterators:
                self._iterators[name] = self._open(name, self._shards[name])
            return self._iterators[name]

    def begin_steps(self) -> None:
        """Warn if a batch was taken before the first step, which puts each save a batch ahead."""
        if not self._has_begun_steps:
            for name in self._iterators.keys() & self._with_ids:
                self._iterators[name].warn_if_in_pass()
            for passes in self._passes.values():
                passes.warn_if_in_pass()
        self._has_begun_steps = True

    def with_records(
        self, files: Mapping[str, Writer], step: int, sharded: bool
    ) -> Mapping[str, Writer]:
        """Return a save's files, together with this rank's part of the datasets' records."""
        # A folder that was copied from the last checkpoint holds that checkpoint's records.
        folders = tuple(map(record.folder, self.names))
        files = {file: write for file, write in files.items() if not file.startswith(folders)}
        for name in self.names:
            contents = self._record(name, step, sharded)
            files |= {file: functools.partial(_write, data) for file, data in contents.items()}
        return files

    def saved(self, step: int, sharded: bool) -> None:
        """Count a finished sharded save, to tell it from the next one at the same step."""
        if self._with_ids and sharded:
            self._sharded_saves[step] += 1

    def saved_url(self) -> None:
        for name in self.names:
            if name in self._with_ids or self._record(name, 0, sharded=False):
                warn_once(
                    f"a checkpoint that is saved as a URL cannot hold the place in dataset "
                    f"{name!r}, so a resume will start it again. Save a folder."
                )

    def _record(self, name: str, step: int, sharded: bool) -> dict[str, bytes]:
        """Return this rank's files of a record. Before the first read, that is the restored one."""
        if name in self._with_ids:
            iterator = self.open(name)
            with self._reporting():
                return dict(iterator.record((step, self._sharded_saves[step]) if sharded else None))
        passes = self._passes_over(name)
        if passes.has_no_place:
            warn_once(
                f"a checkpoint was saved in mid-epoch of dataset {name!r}, whose order a resume "
                "cannot repeat, so it will start again from its first row. To go on in mid-epoch, "
                f"set datasets.{name}.id_column"
                f"{'' if self._shards[name].is_split else ', and split it'}."
            )
            return {record.in_pass_marker(name): b""}
        place = passes.place()
        return record.place_files(name, place, self._session.context, sharded) if place else {}

    def _passes_over(self, name: str) -> Passes:
        if name not in self._passes:
            session, checkpoint = self._session, self._session.restore()
            first_step = checkpoint.step if checkpoint else 0
            self._passes[name] = Passes(
                name,
                self._restored_place(checkpoint, name) if checkpoint else None,
                lambda: session.step > first_step,
                session.heartbeat,
            )
        return self._passes[name]

    def _open(self, name: str, shard: DatasetShard) -> Any:
        import ray

        from relight.runtime.datasets.ray_data_internals import PlainIterator, ResumingIterator
        from relight.runtime.embedded import ray_internals

        context = self._session.context
        if shard.is_split and context.dp_size < context.world_size:
            raise DatasetError(
                f"Dataset {name!r} is split over all {context.world_size} workers, and only "
                f"{context.dp_size} of them may have different rows. Use relight.Sampler, or set "
                f"datasets.{name}.split to false and pick the rows by context().dp_rank."
            )
        progress = shard.id_column and self._restored_progress(name, shard.id_column)
        if not ray.is_initialized():
            ray_internals.join(
                os.environ["RELIGHT_RAY_ADDRESS"], os.environ["RELIGHT_NODE_ADDRESS"]
            )
        source, meet = pickle.loads(shard.source), functools.partial(self._meet, name)
        if not shard.is_split:
            whole = pickle.loads(ray.get(source.unsplit_iterator.remote(name)))
            return PlainIterator(whole, self._passes_over(name), shard.is_order_fixed, lambda: None)
        if not progress:
            return PlainIterator(source, self._passes_over(name), shard.is_order_fixed, meet)
        if context.rank == 0:
            checkpoint = self._session.restore()
            consumed = record.read_consumed(checkpoint, name) if checkpoint else {}
            ray.get(source.resume.remote(consumed))
        return ResumingIterator(name, source, progress.epoch, self._session, meet, self._reporting)

    def _restored_place(self, checkpoint: Checkpoint, name: str) -> record.Place | None:
        context = self._session.context
        place, ranks = record.read_place(checkpoint, name, context.rank) or (None, None)
        is_split_anew = place and self._shards[name].is_split and ranks != context.world_size
        if is_split_anew or record.in_pass_marker(name) in checkpoint.files:
            not_exact_once(
                f"dataset {name!r} has no id_column, so the epoch that was under way at step "
                f"{checkpoint.step} starts again from its first row."
            )
            return None
        return place

    def _restored_progress(self, name: str, id_column: str) -> record.Progress:
        checkpoint = self._session.restore()
        saved = checkpoint and record.read_progress(checkpoint, name)
        if checkpoint and not saved:
            not_exact_once(
                f"the checkpoint at step {checkpoint.step} holds no place in dataset {name!r}, "
                "which starts at the first row of epoch 0."
            )
        if saved and saved.id_column != id_column:
            raise DatasetError(
                f"The checkpoint knows the rows of dataset {name!r} by {saved.id_column!r}, and "
                f"the job's id_column is {id_column!r}. Put that back, or start a new run."
            )
        return saved or record.Progress(id_column, 0)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except DatasetError as raised:
            error = getattr(raised, "cause", raised)  # Ray wraps what an actor raises
            self._fail(Error("DatasetError", str(error), "final"))
            raise error from None


def _write(content: bytes, stream: io.RawIOBase) -> None:
    stream.write(content)
