"""Saves a surviving rank's state at its last step boundary, after another rank has failed.

At each boundary a rank hands its worker a record of all that is small: its generators, buffers
and plain objects. Weights and optimizer state stay as they are until the next update begins, and
are equal on all ranks. So one survivor can write the whole checkpoint, from its own tensors and
every rank's record. It does so on another thread, since its main one may be stuck in a collective.

Wherever that might not be exact, it refuses and says why.
"""

import pickle
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import xxhash

from relight.schema import bounds
from relight.schema.metrics import merged
from relight.training import cuda, generators
from relight.training.session import NotRescued, Recovery, Rescuer, Writer, current, rank_file, warn
from relight.training.state import formats
from relight.training.state.checks.divergence import not_finite
from relight.training.state.fingerprints import checksum
from relight.training.state.manifest import GENERATORS, Fingerprints, Manifest, files_to_write
from relight.training.state.parts.part import Part, Snapshot
from relight.training.state.position import Position
from relight.training.state.snapshots.boundaries import Guard, pack, unpack
from relight.training.state.snapshots.overlap import ending_with
from relight.training.state.snapshots.saver import ByRank, Request

MAX_RECORD_BYTES = 4 << 20
MAX_SHARE = 0.02
"""Of a step's time that its record may take, beyond `bounds.RECORD_S`."""
SAMPLES = 5


class _Record(NamedTuple):
    position: Position
    request: Request
    generators: generators.Generators
    small: dict[str, bytes]
    large: dict[str, tuple[int, int]]
    """What shows whether two ranks' large tensors are equal."""


class Rescue(Rescuer):
    def __init__(self, parts: Sequence[Part], restored: Manifest | None) -> None:
        self._session, self._parts = current(), parts
        self._guards = {part: Guard() for part in parts}
        self._packed: dict[Part, list[Any]] = {}
        self._checksums: dict[Part, int] = {}
        self._is_proven = False
        """Whether a step was seen to leave the large tensors alone until its update."""
        self._was_equal = restored.equal_on_all_ranks() if restored else {}
        """For each object, its state and its buffers: whether the last save had one copy."""
        self._first: tuple[int, dict[str, bytes]] | None = None
        self._last: dict[str, bytes] = {}
        self._seed: int | None = None
        self._step: int | None = None
        self._refusal: str | None = None
        self._is_updating = self._is_frozen = self._has_left_the_step = False
        self._changed = threading.Condition()
        self._costs_s, self._marked_at = deque[float](maxlen=SAMPLES), time.monotonic()
        self._sees_updates = sum(part.watch_updates(self._before_update) for part in parts) > 0

    def mark(self, step: int, position: Position, request: Request, seed: int | None) -> None:
        """Note a step boundary. With a `seed`, the generators follow from it."""
        self._wait_for_gpu()
        with self._changed:
            self._changed.wait_for(lambda: not self._is_frozen)
            is_settled = all(part.is_settled() for part in self._parts)
            if is_settled and not self._refusal:
                began, self._seed = time.thread_time(), seed
                try:
                    self._session.record_step(step, self._record(step, position, request))
                    self._check_cost(time.thread_time() - began)
                except NotRescued as refusal:
                    self._refuse(str(refusal))
            self._step, self._is_updating = step if is_settled else None, False
            self._has_left_the_step = False
            self._changed.notify_all()
        if self._refusal or seed is None or self._session.context.world_size == 1:
            self._session.expect_recovery(Recovery.MEMORY)

    def note_comparison(self, by_rank: ByRank) -> None:
        """A save has shown which objects are equal on all ranks."""
        for name in by_rank[0]:
            states, buffers, _ = zip(*(theirs[name] for theirs in by_rank), strict=True)
            self._was_equal[name] = len(set(states)) == 1, len(set(buffers)) == 1

    def note_omission(self) -> None:
        """`State` lacks an object. Checkpoints may yet fall where that does no harm."""
        with self._changed:
            self._refuse("a resume from any step would not be exact", since="checkpoint")
        self._session.expect_recovery(Recovery.INEXACT)

    def has_changed(self) -> bool | None:
        """Whether an object differs from the last boundary's record. None if there is no record."""
        if self._refusal or not self._last:
            return None
        # A loader changes when it runs out of data, which is no training.
        parts = (part for part in self._parts if not part.is_iterable)
        return any(pack(part.at_boundary())[0] != self._last[part.name] for part in parts)

    def leave_step(self) -> None:
        with self._changed:
            self._has_left_the_step = True
            self._changed.notify_all()

    def freeze(self) -> int | None:
        with self._changed:
            self._changed.wait_for(
                lambda: not self._is_updating or self._has_left_the_step or self._refusal,
                bounds.UPDATE_S,
            )
            if self._refusal:
                raise NotRescued(self._refusal)
            if self._is_updating:
                raise NotRescued("it was in the middle of an update")
            self._is_frozen = True
            return self._step

    def checksum(self) -> int | None:
        if self._session.context.world_size < 3 or not self._session.compares_replicas:
            return None
        return checksum([tensor for guard in self._guards.values() for tensor in guard.tensors])

    def files(self, records: Sequence[bytes | None]) -> tuple[dict[str, Writer], dict[str, Any]]:
        ours = pickle.loads(records[self._session.context.rank] or b"")
        by_rank: list[_Record] = [
            pickle.loads(record) if record else self._stand_in(rank, ours)
            for rank, record in enumerate(records)
        ]
        self._check_tensors(by_rank, ours)
        fingerprints = [{p.name: _fingerprints(p, each) for p in self._parts} for each in by_rank]
        step, ended = self._step or 0, any(record.request.last for record in by_rank)
        snapshots: dict[tuple[Part, bytes], Snapshot] = {}
        files: dict[str, Writer] = {}
        for rank, record in enumerate(by_rank):
            theirs = {}
            for part in self._parts:
                if (key := (part, record.small[part.name])) not in snapshots:
                    snapshots[key] = part.rescued(unpack(key[1], self._packed[part]))
                theirs[part] = snapshots[key]
            contents = files_to_write(rank, theirs, fingerprints, step, ended, ours.position)
            files |= {name: formats.writer(name, state) for name, state in contents.items()}
            files[rank_file(rank, GENERATORS)] = formats.json_writer(record.generators)
        metrics = reduce(merged, [each.request.metrics for each in reversed(by_rank)])
        # The main thread goes on while they are copied.
        return ending_with(self._check_unchanged, files), metrics

    def _record(self, step: int, position: Position, request: Request) -> bytes:
        small, large = {}, {}
        for part, guard in self._guards.items():
            try:
                small[part.name], self._packed[part] = pack(part.at_boundary())
                guard.mark([*part.large_tensors(), *self._packed[part]])
            except NotRescued:
                raise
            except Exception as error:
                raise NotRescued(f"{part.name} cannot be copied at each step: {error!r}") from error
            if guard.tensors and not self._sees_updates:
                raise NotRescued(f"State has no optimizer, to tell when {part.name} changes")
            if not self._is_proven:
                self._checksums[part] = checksum(guard.tensors)
            large[part.name] = guard.digest, self._checksums[part]
        if sum(map(len, small.values())) > MAX_RECORD_BYTES:
            name = max(small, key=lambda name: len(small[name]))
            raise NotRescued(f"{name} is too large to be copied at each step")
        self._first, self._last = self._first or (step, small), small
        drawn = self._generators(step, self._session.context.rank)
        return pickle.dumps(_Record(position, request, drawn, small, large))

    def _generators(self, step: int, rank: int) -> generators.Generators:
        if self._seed is None:
            return generators.capture()
        return generators.seeded(generators.after_step(self._seed, step, rank))

    def _check_cost(self, cost_s: float) -> None:
        step_s, self._marked_at = time.monotonic() - self._marked_at, time.monotonic()
        self._costs_s.append(cost_s)
        least_s = min(self._costs_s)
        if len(self._costs_s) == SAMPLES and least_s > bounds.RECORD_S + MAX_SHARE * step_s:
            raise NotRescued(f"copying the objects at each step took {least_s * 1e3:.0f} ms")

    def _before_update(self) -> None:
        """Called on the main thread, before any optimizer's step."""
        self._session.before_update()
        self._wait_for_gpu()
        with self._changed:
            self._changed.wait_for(lambda: not self._is_frozen)
            is_first = self._step is not None and not (self._is_updating or self._refusal)
            if is_first and not self._is_proven:
                try:
                    self._check_unchanged()
                    self._is_proven = True
                except NotRescued as refusal:
                    self._refuse(str(refusal))
            self._is_updating = True

    def _wait_for_gpu(self) -> None:
        """NCCL's collectives return at once. Without this wait, an update would be queued behind
        one that a dead peer never joins, and this rank would be stuck with the lock held.
        """
        if not self._refusal and self._session.context.world_size > 1:
            cuda.wait_for_stream()

    def _check_unchanged(self) -> None:
        for part, guard in self._guards.items():
            is_changed = not self._is_proven and checksum(guard.tensors) != self._checksums[part]
            if is_changed or guard.has_changed():
                raise NotRescued(f"{part.name} changes before the optimizer's step")

    def _check_tensors(self, by_rank: Sequence[_Record], ours: _Record) -> None:
        self._check_unchanged()
        for part, guard in self._guards.items():
            differs = any(record.large[part.name] != ours.large[part.name] for record in by_rank)
            if guard.tensors and (differs or not self._was_equal.get(part.name, [True])[0]):
                raise NotRescued(f"{part.name} is each rank's own, and too large to record")
            if names := not_finite(dict(part.weights())):
                raise NotRescued(f"{names[0]} is not finite")

    def _stand_in(self, rank: int, ours: _Record) -> _Record:
        """What a rank would have recorded, if it was killed short of this boundary or is lost."""
        missing = f"rank {rank} left no record of the step, and"
        if self._seed is None:
            raise NotRescued(f"{missing} its generators are unknown without steps(seed=...)")
        assert self._step is not None and self._first
        first_step, first = self._first
        for part in self._parts:
            is_equal, has_equal_buffers = self._was_equal.get(part.name, (False, False))
            if part.has_buffers and not part.takes_buffers(rank):
                is_constant = first_step < self._step and first[part.name] == ours.small[part.name]
                is_equal &= has_equal_buffers and is_constant
            if not (is_equal and part.is_kept_equal):
                raise NotRescued(f"{missing} its {part.name} may differ from the others'")
        return ours._replace(generators=self._generators(self._step, rank))

    def _refuse(self, why: str, since: str = "snapshot") -> None:
        if not self._refusal:
            self._refusal, self._guards, self._packed = why, {}, {}
            warn(f"a crash will cost the steps since the last {since}, as {why}.")


def _fingerprints(part: Part, record: _Record) -> Fingerprints:
    small = xxhash.xxh3_64_intdigest(record.small[part.name])
    return Fingerprints(0, small, small) if part.has_buffers else Fingerprints(small, 0, small)
