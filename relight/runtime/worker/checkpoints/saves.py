"""The memory and threads behind a worker's saves. `save_machine.py` makes every decision."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from relight.errors import Error, StorageError
from relight.runtime.protocol import buffers
from relight.runtime.protocol.messages import Holder, News
from relight.runtime.protocol.trainer_messages import Reserve
from relight.runtime.worker.checkpoints import peers
from relight.runtime.worker.checkpoints import save_machine as machine
from relight.storage import sharing, transfer
from relight.storage.store import Store
from relight.storage.threads import background
from relight.training import contention


@dataclass(eq=False)
class _Buffer:
    fd: int = field(default_factory=buffers.create)
    stamp: bytes = b""
    store: Store = field(init=False)
    """The storage of the run that filled the buffer. The worker may since have begun another."""


class Saves:
    """Feeds the machine from any thread, and hashes and uploads while training goes on."""

    _store: Store

    def __init__(self, node_id: str, listener: socket.socket, tell: Callable[[News], None]) -> None:
        self._node_id, self._tell = node_id, tell
        self._machine = machine.SaveMachine()
        self._buffers = [_Buffer() for _ in range(machine.BUFFERS)]
        self._changed = threading.Condition()
        self._aborted = threading.Event()
        self._overtaking = threading.Lock()
        self._address: tuple[str, int] = listener.getsockname()[:2]
        background(peers.serve, listener, lambda: [buffers.path_of(b.fd) for b in self._buffers])

    def begin_run(self, run_store: Store) -> None:
        self._store = run_store

    def handle(self, event: machine.Event) -> None:
        with self._changed:
            self._carry_out(self._machine.handle(event))
            self._changed.notify_all()

    def announce(self, news: News) -> None:
        """Send news to the controller, after the offers of all saves that have been copied."""
        self.handle(machine.Announce(news))

    def reserve(self, gone: threading.Event, *, waits: bool = True) -> tuple[int, int] | None:
        """Return a free buffer's number and descriptor. The wait ends if the trainer is `gone`."""
        with self._changed:
            while not gone.is_set():
                granted = self._carry_out(self._machine.handle(Reserve(waits)))
                if granted or not waits:
                    return granted
                self._changed.wait(0.05)
        return None

    def snapshot_steps(self) -> frozenset[int]:
        with self._changed:
            return frozenset(self._machine.snapshots)

    def _carry_out(self, commands: list[machine.Command]) -> tuple[int, int] | None:
        """Return the number and descriptor of the buffer that the commands grant, if they do."""
        granted = None
        for command in commands:
            match command:
                case machine.Grant(number):
                    granted = number, self._prepare(self._buffers[number])
                case machine.Hash(number):
                    background(self._report, number, partial(self._hash, command))
                case machine.StartUpload(number):
                    background(self._report, number, partial(self._upload, command, self._aborted))
                case machine.AbortUploads():
                    self._aborted.set()
                    self._aborted = threading.Event()
                case _:
                    self._tell(command)
        return granted

    def _prepare(self, buffer: _Buffer) -> int:
        while not (stamp := buffers.restamp(buffer.fd)):
            # A restore still has the memory mapped, and keeps it alive. We take new memory.
            mapped, buffer.fd = buffer.fd, buffers.create()
            os.close(mapped)
        buffer.stamp, buffer.store = stamp, self._store
        return buffer.fd

    def _report(self, number: int, work: Callable[[], machine.Event]) -> None:
        """Do the work on a buffer, and tell the machine how it ended."""
        try:
            result = work()
        except StorageError as error:
            result = machine.WorkFailed(number, Error("StorageError", str(error), "storage"))
        except Exception as exception:
            result = machine.WorkFailed(number, Error.of(exception, "bug"))
        self.handle(result)

    def _hash(self, order: machine.Hash) -> machine.Hashed:
        buffer = self._buffers[order.buffer]
        views, path = buffers.views(buffer.fd, order.extents), buffers.path_of(buffer.fd)
        files = tuple(transfer.describe(name, data) for name, data in views.items())
        holder = Holder(self._node_id, path, self._address, buffer.stamp, order.extents)
        return machine.Hashed(order.buffer, files, holder)

    def _upload(self, order: machine.StartUpload, aborted: threading.Event) -> machine.Stored:
        def is_aborted() -> bool:
            """This is called before each piece, so it is also where an overtaken upload pauses."""
            with nullcontext() if order.overtakes else self._overtaking:
                return aborted.is_set()

        buffer, cost_s = self._buffers[order.buffer], contention.start_measuring(time.process_time)
        views = buffers.views(buffer.fd, order.extents)
        borrows: tuple[str, ...] = ()
        with self._overtaking if order.overtakes else nullcontext():
            if isinstance(order, machine.StartUploadOfChanges):
                borrows = sharing.upload(
                    buffer.store, order.folder, views, order.cuts, order.terms, abandoned=is_aborted
                )
            else:
                transfer.upload(buffer.store, order.folder, views, abandoned=is_aborted)
        return machine.Stored(order.buffer, cost_s(), borrows)
