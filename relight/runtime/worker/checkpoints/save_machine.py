"""The worker's side of a save, as a state machine: events go in, and commands come out.

A trainer copies each save into one of its worker's buffers. From then on this machine owns the
save, and the state of the buffer is the state of the save:

    Free ─▶ Filling ─┬─▶ Copied ─▶ Offered ─▶ Queued ─▶ Uploading ─▶ Free (the save is stored)
                     │      ▲                               └──────▶ Aborting ─▶ Free
                     ├───▶ Kept ─▶ Secured
                     │      ▲
                     └─▶ Hashing

A snapshot is hashed only if it is to be copied to other nodes. The copies that this worker holds
for others are in `copy_machine.py`.

A save is dropped by freeing its buffer early. The machine does no I/O, reads no clock and starts no
thread. `saves.py` carries out its commands on a real worker, and the simulation does so in tests.
"""

import itertools
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from relight.errors import Error
from relight.run.data import Metrics
from relight.run.model import File
from relight.runtime.protocol import messages as m
from relight.runtime.protocol import trainer_messages as says
from relight.runtime.worker.checkpoints import copy_machine
from relight.storage.sharing import Cuts, Terms

# Commands. Any other command is news, which is sent to the controller.


@dataclass(frozen=True, slots=True)
class Grant:
    """Hand this buffer to the trainer that asked for one."""

    buffer: int


@dataclass(frozen=True, slots=True)
class Hash:
    """Hash the files in a buffer. Answered with `Hashed` or `WorkFailed`."""

    buffer: int
    extents: m.Extents
    cuts: Mapping[str, Cuts]


@dataclass(frozen=True, slots=True)
class StartUpload:
    """Upload these files of a buffer. Answered with `Stored` or `WorkFailed`."""

    buffer: int
    folder: str
    extents: m.Extents
    overtakes: bool
    """Whether an upload that is already running must pause until this one has ended."""


@dataclass(frozen=True, slots=True)
class StartUploadOfChanges(StartUpload):
    """Upload only the new pieces of these files, and repair the stored ones if they are damaged."""

    cuts: Mapping[str, Cuts]
    terms: Terms


@dataclass(frozen=True, slots=True)
class AbortUploads:
    """Make the running uploads end as soon as they can."""


Command = Grant | Hash | StartUpload | AbortUploads | copy_machine.Command


# Events, besides the messages of the trainer and the controller.


@dataclass(frozen=True, slots=True)
class AttemptBegan:
    """A new trainer is about to start, and the previous one is gone."""


@dataclass(frozen=True, slots=True)
class Announce:
    """Send this news, but only after the offers of all saves that have been copied so far."""

    news: m.News


@dataclass(frozen=True, slots=True)
class Hashed:
    buffer: int
    files: tuple[File, ...]
    holder: m.Holder
    cost_s: float = 0


@dataclass(frozen=True, slots=True)
class Stored:
    buffer: int
    cost_s: float
    borrows: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class WorkFailed:
    buffer: int
    error: Error


FromTrainer = says.Reserve | says.Unreserve | says.SaveResult | says.RescueCopied | m.SavingToStop
FromController = m.Upload | m.OfferSnapshot | m.Hurry | m.Abandon | m.CopyTo | m.Secured
FromWorker = AttemptBegan | Announce | Hashed | Stored | WorkFailed
Event = FromTrainer | FromController | FromWorker | copy_machine.Event


# The states of a buffer.


class Free:
    """No save needs the buffer. A restore may still read the files that were last in it."""


class Filling:
    """The trainer is copying into the buffer."""


@dataclass(frozen=True, slots=True)
class Kept:
    """The buffer holds a snapshot. It is not uploaded unless a rescue needs it."""

    snapshot: says.SnapshotCopied


class Hashing(Kept):
    """The snapshot is being hashed, so that its copies can be checked."""


class Secured(Kept):
    """The snapshot is the newest that outlives any one node, so no other may overwrite it."""


@dataclass(frozen=True, slots=True)
class Copied:
    """The buffer holds this rank's part of a save, which is offered once it has been hashed."""

    part: m.Part
    copy: says.Copy


@dataclass(frozen=True, slots=True)
class Offered:
    """The controller has yet to say which of the files this worker must upload."""

    serial: int
    purpose: m.Purpose
    copy: says.Copy


@dataclass(frozen=True, slots=True)
class Queued:
    """The upload waits for an earlier one to end."""

    serial: int
    upload: StartUpload


@dataclass(frozen=True, slots=True)
class Uploading:
    serial: int
    upload: StartUpload


@dataclass(frozen=True, slots=True)
class Aborting(Uploading):
    """The save is dropped, but its upload still reads the buffer."""


BufferState = Free | Filling | Kept | Copied | Offered | Queued | Uploading | Aborting
S = TypeVar("S", bound=BufferState)


class SaveMachine:
    """One worker's saves. It lasts across attempts, because an upload may outlive its trainer."""

    def __init__(self) -> None:
        self.buffers: dict[int, BufferState] = dict.fromkeys(range(m.BUFFERS), Free())
        """The worker's own buffers, and each mirror for as long as its copy is being uploaded."""
        self._last_filled: int | None = None
        self._serials = itertools.count()
        self.copies = copy_machine.CopyMachine(self._serials)
        self._holders: tuple[m.Peer, ...] = ()
        self._commands: list[Command] = []
        self._line = deque[Hash | m.News]()
        """What must reach the controller in order. Its head is the save that is being hashed."""
        self._is_hurried = False
        self._begin_attempt()

    @property
    def snapshots(self) -> dict[int, says.SnapshotCopied]:
        """The snapshots that the buffers hold, by step."""
        return {kept.snapshot.step: kept.snapshot for kept in self._buffers_in(Kept).values()}

    def handle(self, event: Event) -> list[Command]:
        """`Reserve` gets no `Grant` while all buffers are in use, and may be repeated later."""
        self._commands = []
        match event:
            case Announce(news):
                self._put_in_line(news)
            case says.Reserve(waits):
                self._reserve(is_for_save=waits)
            case says.SaveCopied(step, copy, metrics, sharded):
                self._hash(copy, self._next_part(step, sharded, metrics, copy.stall_s))
            case Hashed(buffer) if buffer in self._buffers_in(Hashing):
                self._report_snapshot(event)
            case Hashed():
                self._offer(event)
            case m.Upload():
                self._queue_upload(event)
            case Stored() | WorkFailed():
                self._end_work(event)
            case AttemptBegan():
                self._begin_attempt()
            case says.SnapshotCopied(_, copy) if self._holders:
                self.buffers[copy.buffer], self._last_filled = Hashing(event), copy.buffer
                self._put_in_line(Hash(copy.buffer, copy.extents, copy.cuts))
            case says.SnapshotCopied(_, copy):
                self.buffers[copy.buffer], self._last_filled = Kept(event), copy.buffer
                self._commands.append(m.Snapshotted(copy.stall_s))
            case says.SnapshotSkipped():
                self._commands.append(m.Snapshotted(None))
            case says.UrlSaved(step, url, metrics):
                self._put_in_line(m.UrlOffered(self._next_part(step, False, metrics, 0), url))
            case says.SaveVoided(step):
                self._put_in_line(m.PartVoided(self._next_part(step, True, {}, 0)))
            case says.Unreserve(buffer):
                self.buffers[buffer] = Free()
            case says.RescueCopied(step, copy, metrics):
                purpose = m.Purpose.PEER_RESCUE
                self._hash(copy, m.Part(step, purpose, metrics=metrics, stall_s=copy.stall_s))
            case m.OfferSnapshot(step) if kept := self.snapshots.get(step):
                purpose, copy = m.Purpose.MEMORY_RESCUE, kept.copy
                self._hash(copy, m.Part(step, purpose, sharded=True, stall_s=copy.stall_s))
            case m.OfferSnapshot():
                self._commands.append(m.NotRescued("its snapshot is gone"))
            case m.SavingToStop():
                self._purpose = m.Purpose.STOP
                self._commands.append(event)
            case m.Hurry():
                self._is_hurried = True
            case m.Abandon():
                self._abandon()
            case m.Secured(step):
                self._secure(step)
            case m.CopyTo(peers=peers):
                self._holders = peers
                if not peers:
                    self._secure(None)
            case _ if isinstance(event, copy_machine.Event):
                self._commands += self.copies.handle(event)
        self._give_back_mirrors()
        return self._commands

    def _begin_attempt(self) -> None:
        """Drop all that the previous attempt left, except its uploads."""
        self._free(Filling, Kept, Secured, Offered)
        self._purpose = m.Purpose.ROUTINE
        self._is_hurried = False
        self._repeats = Counter[tuple[int, bool]]()

    def _reserve(self, is_for_save: bool) -> None:
        """Grant the first usable buffer, so that the second takes no memory until it is needed.

        The newest snapshot is overwritten last, since it must remain until every rank has the next.
        Only a save may overwrite the secured snapshot, and only if it would otherwise have to wait
        for an upload.
        """
        kept = [buffer for buffer, state in self.buffers.items() if type(state) is Kept]
        usable = sorted([*self._buffers_in(Free), *kept])
        if is_for_save and not usable and not self._buffers_in(Hashing):
            usable = list(self._buffers_in(Secured))
        queued = {n: state for n, state in self._buffers_in(Queued).items() if n < m.BUFFERS}
        if is_for_save and self._is_hurried and not usable and queued:
            usable = [min(queued)]
            self._commands.append(m.Displaced(queued[usable[0]].serial))
        if usable:
            buffer = min(usable, key=lambda each: each in kept and each == self._last_filled)
            self.buffers[buffer] = Filling()
            self._commands.append(Grant(buffer))

    def _report_snapshot(self, hashed: Hashed) -> None:
        snapshot = self._buffers_in(Hashing)[hashed.buffer].snapshot
        self.buffers[hashed.buffer], copy = Kept(snapshot), snapshot.copy
        step, in_pieces = snapshot.step, frozenset(copy.cuts)
        self._commands.append(
            m.SnapshotHashed(step, hashed.files, hashed.holder, in_pieces, hashed.cost_s)
        )
        self._line[0] = m.Snapshotted(copy.stall_s)
        self._advance_line()

    def _secure(self, step: int | None) -> None:
        for buffer, kept in self._buffers_in(Kept).items():
            if not isinstance(kept, Hashing):
                state = Secured if kept.snapshot.step == step else Kept
                self.buffers[buffer] = state(kept.snapshot)

    def _give_back_mirrors(self) -> None:
        for buffer in [buffer for buffer in self._buffers_in(Free) if buffer >= m.BUFFERS]:
            del self.buffers[buffer]
            self._commands += self.copies.take_back(buffer)

    def _next_part(self, step: int, sharded: bool, metrics: Metrics, stall_s: float) -> m.Part:
        repeat = self._repeats[step, sharded]
        self._repeats[step, sharded] += 1
        return m.Part(
            step, self._purpose, sharded=sharded, repeat=repeat, metrics=metrics, stall_s=stall_s
        )

    def _hash(self, copy: says.Copy, part: m.Part) -> None:
        self.buffers[copy.buffer], self._last_filled = Copied(part, copy), copy.buffer
        self._put_in_line(Hash(copy.buffer, copy.extents, copy.cuts))

    def _offer(self, hashed: Hashed) -> None:
        copied, serial = self._buffers_in(Copied)[hashed.buffer], next(self._serials)
        self.buffers[hashed.buffer] = Offered(serial, copied.part.purpose, copied.copy)
        in_pieces = frozenset(copied.copy.cuts)
        self._line[0] = m.FilesOffered(copied.part, serial, hashed.files, hashed.holder, in_pieces)
        self._advance_line()

    def _put_in_line(self, item: Hash | m.News) -> None:
        self._line.append(item)
        if len(self._line) == 1:
            self._advance_line()

    def _advance_line(self) -> None:
        """Send the news at the head of the line, and start to hash the next save behind it."""
        while self._line and not isinstance(self._line[0], Hash):
            self._commands.append(self._line.popleft())
        if self._line:
            self._commands.append(self._line[0])

    def _queue_upload(self, order: m.Upload) -> None:
        if lent := self.copies.lend(order.serial):
            self.buffers[lent.buffer] = Offered(order.serial, m.Purpose.ROUTINE, lent)
        offers = self._buffers_in(Offered)
        buffer = next((buffer for buffer in offers if offers[buffer].serial == order.serial), None)
        if buffer is None:  # The copy was freed while this order was on its way.
            self._commands.append(m.Displaced(order.serial))
            return
        copy = offers[buffer].copy
        extents = {name: copy.extents[name] for name in order.names}
        overtakes = self._is_hurried and offers[buffer].purpose is m.Purpose.STOP
        upload = StartUpload(buffer, order.folder, extents, overtakes)
        if isinstance(order, m.UploadChanges):
            upload = StartUploadOfChanges(
                buffer, order.folder, extents, overtakes, copy.cuts, order.terms
            )
        self.buffers[buffer] = Queued(order.serial, upload)
        self._start_uploads()

    def _start_uploads(self) -> None:
        """Run one upload at a time, and beside it at most one that overtakes it."""
        for queued in sorted(self._buffers_in(Queued).values(), key=lambda each: each.serial):
            running = self._buffers_in(Uploading).values()
            if all(each.upload.overtakes != queued.upload.overtakes for each in running):
                self.buffers[queued.upload.buffer] = Uploading(queued.serial, queued.upload)
                self._commands.append(queued.upload)

    def _end_work(self, result: Stored | WorkFailed) -> None:
        was_last_to_abort = self._buffers_in(Aborting).keys() == {result.buffer}
        match self.buffers[result.buffer], result:
            case Uploading(serial), Stored(cost_s=cost_s, borrows=borrows):
                self._commands.append(m.Uploaded(serial, cost_s, borrows))
            case Aborting(), WorkFailed(error=Error(kind="storage")):
                pass  # An aborted upload ends with this error.
            case Copied() | Hashing(), WorkFailed(error=error):
                self._line[0] = m.Failed(error)
                self._advance_line()
            case Uploading(serial), WorkFailed(error=error):
                self._commands += m.Failed(error), m.UploadFailed(serial)
        self.buffers[result.buffer] = Free()
        if was_last_to_abort:
            self._commands.append(m.Abandoned())
        self._start_uploads()

    def _abandon(self) -> None:
        """Answer only when no upload runs any more, since the controller then deletes the files."""
        self._free(Offered, Queued)
        running = self._buffers_in(Uploading)
        for buffer, uploading in running.items():
            self.buffers[buffer] = Aborting(uploading.serial, uploading.upload)
        self._commands.append(AbortUploads() if running else m.Abandoned())

    def _buffers_in(self, state: type[S]) -> dict[int, S]:
        return {buffer: each for buffer, each in self.buffers.items() if isinstance(each, state)}

    def _free(self, *states: type[BufferState]) -> None:
        self.buffers |= {n: Free() for n, each in self.buffers.items() if type(each) in states}
