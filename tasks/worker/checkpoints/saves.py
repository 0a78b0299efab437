"""The worker's side of a save: it holds snapshots, and uploads them while training goes on."""

import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from relight.schema.attempt import RescuedFrom
from relight.schema.errors import Error, StorageError
from relight.schema.run import File
from relight.storage import transfer
from relight.storage.store import Store
from relight.storage.threads import background
from relight.tasks.protocol import buffers
from relight.tasks.protocol.messages import (
    Abandoned,
    Displaced,
    Failed,
    Holder,
    News,
    NotRescued,
    Offer,
    Snapshotted,
    Upload,
    Uploaded,
)
from relight.tasks.protocol.trainer_messages import Snapshot
from relight.tasks.worker.checkpoints import peers
from relight.training import contention

BUFFERS = 2


@dataclass(eq=False)
class _Buffer:
    fd: int = field(default_factory=buffers.create)
    stamp: bytes = b""
    busy: bool = False
    extents: dict[str, tuple[int, int]] = field(default_factory=dict)
    for_stop: bool = False
    upload: tuple[int, Future[None]] | None = None
    """With the save's serial."""
    snapshot: Snapshot | None = None
    """If it holds one that is only in memory."""


class Saves:
    _store: Store

    def __init__(self, node_id: str, listener: socket.socket, tell: Callable[[News], None]) -> None:
        self._node_id, self._tell = node_id, tell
        self._buffers = [_Buffer() for _ in range(BUFFERS)]
        self._newest: _Buffer | None = None
        self._offered: dict[int, _Buffer] = {}
        self._serials = itertools.count()
        self._freed = threading.Condition()
        self._abandoned = threading.Event()
        self._hashing, self._uploading = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._is_hurried = False
        self._overtaking, self._overtaken = ThreadPoolExecutor(1), threading.Lock()
        self._address: tuple[str, int] = listener.getsockname()[:2]
        background(peers.serve, listener, lambda: [buffers.path_of(b.fd) for b in self._buffers])

    def begin_run(self, run_store: Store) -> None:
        self._store = run_store

    def begin_attempt(self) -> None:
        """Only the uploads of earlier attempts go on."""
        self._is_hurried = False
        self._free_offered()
        for buffer in self._buffers:
            buffer.snapshot = None

    def reserve(self, gone: threading.Event, *, waits: bool = True) -> tuple[int, int] | None:
        """A free buffer's number and descriptor.

        It is the first, so that the second takes no memory unless uploads lag or the first holds
        the newest snapshot, which must last until every rank has the next.
        """
        with self._freed:
            while not gone.is_set():
                if waits and self._is_hurried and all(buffer.busy for buffer in self._buffers):
                    self._displace_a_queued_upload()
                if free := [buffer for buffer in self._buffers if not buffer.busy]:
                    buffer = min(free, key=lambda b: bool(b.snapshot) and b is self._newest)
                    self._empty(buffer)
                    return self._buffers.index(buffer), buffer.fd
                if not waits:
                    break
                self._freed.wait(0.05)
        return None

    def unreserve(self, number: int) -> None:
        self._free(self._buffers[number])

    def keep(self, snapshot: Snapshot) -> None:
        """Hold a snapshot in memory. It is not even hashed, unless a failure calls for it."""
        if snapshot.buffer is not None:
            self._newest = buffer = self._buffers[snapshot.buffer]
            buffer.snapshot = snapshot
            self._free(buffer)
        self._tell(Snapshotted(None if snapshot.buffer is None else snapshot.stall_s))

    def snapshots(self) -> frozenset[int]:
        return frozenset(each.step for each in (b.snapshot for b in self._buffers) if each)

    def offer_snapshot(self, step: int) -> None:
        with self._freed:
            for buffer in self._buffers:
                if buffer.snapshot and buffer.snapshot.step == step:
                    buffer.busy = True
                    self.offer(buffer.snapshot, rescued_from="memory")
                    return
        self._tell(NotRescued("its snapshot is gone"))

    def offer(
        self,
        snapshot: Snapshot,
        repeat: int = 0,
        for_stop: bool = False,
        rescued_from: RescuedFrom | None = None,
    ) -> None:
        """Hash the snapshot and offer it. The controller says which of its files to upload."""
        number, extents, url, step, metrics, sharded, stall_s, *_ = snapshot
        buffer = None if number is None else self._buffers[number]
        self._newest = buffer or self._newest

        def offer() -> None:
            serial, files, holder = next(self._serials), tuple[File, ...](), None
            if buffer:
                self._offered[serial], buffer.extents, buffer.for_stop = buffer, extents, for_stop
                views = buffers.views(buffer.fd, extents)
                files = tuple(transfer.describe(name, data) for name, data in views.items())
                path = buffers.path_of(buffer.fd)
                holder = Holder(self._node_id, path, self._address, buffer.stamp, extents)
            part = Offer(serial, step, repeat, sharded, url, files, metrics, stall_s, for_stop)
            is_void = not (buffer or url)
            self._tell(replace(part, rescued_from=rescued_from, holder=holder, is_void=is_void))

        self._hashing.submit(self._guarded, offer)

    def after_offers(self, news: News) -> None:
        self._hashing.submit(self._tell, news)

    def upload(self, order: Upload) -> None:
        buffer, abandoned, store = self._offered.pop(order.serial), self._abandoned, self._store
        overtakes = self._is_hurried and buffer.for_stop

        def is_abandoned() -> bool:
            """Asked before each part, so it is also where an older upload lets the stop's pass."""
            with nullcontext() if overtakes else self._overtaken:
                return abandoned.is_set()

        def upload() -> None:
            cost_s = contention.start_measuring(time.process_time)
            try:
                views = buffers.views(buffer.fd, {n: buffer.extents[n] for n in order.names})
                with self._overtaken if overtakes else nullcontext():
                    transfer.upload(store, order.folder, views, abandoned=is_abandoned)
                self._tell(Uploaded(order.serial, cost_s()))
            except StorageError as error:
                if not abandoned.is_set():
                    self._tell(Failed(Error("StorageError", str(error), "storage")))
            finally:
                self._free(buffer)

        thread = self._overtaking if overtakes else self._uploading
        buffer.upload = order.serial, thread.submit(self._guarded, upload)

    def hurry(self) -> None:
        """In this attempt, the stop's save waits neither for a buffer nor for older uploads."""
        self._is_hurried = True

    def abandon(self) -> None:
        self._abandoned.set()
        self._abandoned = threading.Event()
        self._free_offered()
        self._uploading.submit(self._overtaking.submit, self._tell, Abandoned())

    def _empty(self, buffer: _Buffer) -> None:
        while not (stamp := buffers.restamp(buffer.fd)):
            # A restore still has it mapped. That keeps the memory for as long as it needs it.
            read, buffer.fd = buffer.fd, buffers.create()
            os.close(read)
        buffer.stamp, buffer.busy, buffer.upload, buffer.snapshot = stamp, True, None, None

    def _free_offered(self) -> None:
        while self._offered:
            self._free(self._offered.popitem()[1])

    def _displace_a_queued_upload(self) -> None:
        for buffer in self._buffers:
            if buffer.upload and buffer.upload[1].cancel():
                self._tell(Displaced(buffer.upload[0]))
                buffer.busy = False
                return

    def _free(self, buffer: _Buffer) -> None:
        with self._freed:
            buffer.busy = False
            self._freed.notify()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as exception:
            self._tell(Failed(Error.of(exception, "bug")))
