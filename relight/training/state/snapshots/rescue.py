"""Saves a surviving rank's state at its last step boundary, after another rank has failed.

At each boundary a rank hands its worker a record of its small state: its generators, buffers and
plain objects. Weights and optimizer state stay as they are until the next update begins, and are
equal on all ranks. So one survivor can write the whole save, from its own tensors and every rank's
record. It does so on another thread, since its main thread may be stuck in a collective.

Wherever the result might not be exact, the rescue raises `NotRescued` with the reason.
"""

import pickle
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import xxhash

from relight import bounds
from relight.run.metrics import merged
from relight.training import cuda, generators
from relight.training.session import NotRescued, Recovery, Rescuer, Writer, current, rank_file, warn
from relight.training.state import formats
from relight.training.state.checks.divergence import not_finite
from relight.training.state.fingerprints import checksum, hashing_once
from relight.training.state.manifest import (
    GENERATORS,
    Fingerprints,
    Manifest,
    files_to_write,
    with_checksums,
)
from relight.training.state.packing import pack, unpack
from relight.training.state.parts.part import Part, SavedObject
from relight.training.state.position import Position
from relight.training.state.snapshots.overlap import ending_with
from relight.training.state.snapshots.saver import ByRank, Request
from relight.training.state.snapshots.watch import Watch, checked_writer

MAX_RECORD_BYTES = 4 << 20
MAX_SHARE = 0.02
"""The share of a step's time that making its record may take, on top of `bounds.RECORD_S`."""
SAMPLES = 5


class _Record(NamedTuple):
    """What one rank records at a step boundary."""

    position: Position
    request: Request
    generators: generators.Generators
    small: dict[str, bytes]
    """Each part's packed `at_boundary` state, by the part's name."""
    large: dict[str, tuple[int, int]]
    """Two hashes for each part: of all its large tensors, and of those in `at_boundary` alone."""
    number: int = 0
    """How many boundaries the step has had before this one."""
    has_first_tensors: bool = True
    """Whether the large tensors are still those of the step's first boundary."""


class Rescue(Rescuer):
    """Records each step boundary on the main thread, and builds a rescue's files on another."""

    _count = 0
    """The number of instances. Only the newest sets flags, or an older one would hide writes."""

    def __init__(self, parts: Sequence[Part], restored: Manifest | None) -> None:
        self._session, self._parts = current(), parts
        self._number = Rescue._count = Rescue._count + 1
        self._watches = {part: Watch() for part in parts}
        self._packed: dict[Part, list[Any]] = {}
        self._is_proven = False
        """Whether a step was seen to leave the large tensors alone until its update."""
        self._was_equal = restored.equal_on_all_ranks() if restored else {}
        """For each object: whether the last save found its state, and its buffers, equal."""
        self._first: tuple[int, _Record] | None = None
        self._marked_step = restored.step if restored else 0
        self._boundaries: list[_Record] = []
        """The records of the latest step's first boundary and, if it had several, of its last."""
        self._last: dict[str, bytes] = {}
        self._seed: int | None = None
        self._step: int | None = None
        self._refusal: str | None = None
        self._is_updating = self._is_frozen = self._has_left_the_step = False
        self._changed = threading.Condition()
        self._costs_s, self._marked_at = deque[float](maxlen=SAMPLES), time.monotonic()
        hooks = self._before_update, self._after_update
        self._sees_updates = sum(part.watch_updates(*hooks) for part in parts) > 0

    def mark(self, step: int, position: Position, request: Request, seed: int | None) -> None:
        """Record a step boundary. With a `seed`, the generators' states are derived from it.

        One step may have several boundaries. For example, another follows the code that ends an
        epoch.
        """
        self._wait_for_gpu()
        is_first, self._marked_step = step != self._marked_step, step
        with self._changed:
            self._changed.wait_for(lambda: not self._is_frozen)
            is_settled = all(part.is_settled() for part in self._parts)
            if is_first:
                self._seed, self._boundaries = seed, []
            if is_settled and not self._refusal:
                began = time.thread_time()
                try:
                    self._add_boundary(step, position, request, seed)
                    self._session.record_step(step, pickle.dumps(self._boundaries))
                    if is_first:
                        self._check_cost(time.thread_time() - began)
                except NotRescued as refusal:
                    self._refuse(str(refusal))
            self._step, self._is_updating = step if is_settled else None, False
            self._has_left_the_step = False
            self._changed.notify_all()
        if self._refusal or (is_first and seed is None) or self._session.context.world_size == 1:
            self._session.expect_recovery(Recovery.MEMORY)

    def is_frozen(self) -> bool:
        return self._is_frozen

    def note_comparison(self, by_rank: ByRank) -> None:
        """Note which objects a save has found to be equal on all ranks."""
        for name in by_rank[0]:
            states, buffers, _ = zip(*(theirs[name] for theirs in by_rank), strict=True)
            self._was_equal[name] = len(set(states)) == 1, len(set(buffers)) == 1
        with self._changed:
            for watch in self._watches.values() if len(by_rank) > 1 else ():
                watch.rehash()

    def note_omission(self) -> None:
        """Turn rescues and snapshots off, because the loop reads a `DataLoader` by itself.

        A checkpoint may still be exact, if it is taken at the end of the loader's pass.
        """
        with self._changed:
            self._refuse("a resume from any step would not be exact", since="checkpoint")
        self._session.expect_recovery(Recovery.INEXACT)

    def has_changed(self) -> bool | None:
        """Whether an object differs from the last boundary's record, or None if there is none."""
        if self._refusal or not self._last:
            return None
        # A loader's state changes when it runs out of data, which does not count as training.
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
        return checksum([tensor for watch in self._watches.values() for tensor in watch.tensors])

    @hashing_once()
    def files(self, records: Sequence[bytes | None]) -> tuple[dict[str, Writer], dict[str, Any]]:
        by_rank = self._at_common_boundary(records)
        local = by_rank[self._session.context.rank]
        self._check_tensors(by_rank, local)
        fingerprints = [{p.name: _fingerprints(p, each) for p in self._parts} for each in by_rank]
        step, ended = self._step or 0, any(record.request.last for record in by_rank)
        hashed = [tensor for watch in self._watches.values() for tensor in watch.hashed]
        changed = NotRescued("its tensors changed while they were copied")
        snapshots: dict[tuple[Part, bytes], SavedObject] = {}
        files: dict[str, Writer] = {}
        for rank, record in enumerate(by_rank):
            theirs = {}
            for part in self._parts:
                if (key := (part, record.small[part.name])) not in snapshots:
                    snapshot = part.rescued(unpack(key[1], self._packed[part]))
                    snapshots[key] = with_checksums(part, snapshot)
                theirs[part] = snapshots[key]
            contents = files_to_write(rank, theirs, fingerprints, step, ended, local.position)
            for name, state in contents.items():
                formats.check(name, state)
                files[name] = checked_writer(name, state, hashed, changed)
            files[rank_file(rank, GENERATORS)] = formats.json_writer(record.generators)
        metrics = reduce(merged, [each.request.metrics for each in reversed(by_rank)])
        # The main thread keeps running while the files are written, so check again at the end.
        return ending_with(self._check_unchanged, files), metrics

    def _at_common_boundary(self, records: Sequence[bytes | None]) -> list[_Record]:
        """Return the ranks' records of the step's last boundary, or its first if any is missing."""
        by_rank: list[list[_Record]] = [pickle.loads(each) if each else [] for each in records]
        local = self._boundaries
        if all(theirs and theirs[-1].number == local[-1].number for theirs in by_rank):
            return [theirs[-1] for theirs in by_rank]
        if not local[-1].has_first_tensors:
            raise NotRescued("its tensors have changed since the last boundary that all ranks saw")
        return [t[0] if t else self._stand_in(rank, local[0]) for rank, t in enumerate(by_rank)]

    def _add_boundary(
        self, step: int, position: Position, request: Request, seed: int | None
    ) -> None:
        earlier, watches = self._boundaries, self._watches.values()
        is_same = bool(earlier) and not any(watch.has_changed() for watch in watches)
        places = [watch.places for watch in watches] if earlier else []
        small, large = self._copy_objects()
        self._set_flags()
        self._last, rng_states = small, _generators(seed, step, self._session.context.rank)
        record = _Record(position, request, rng_states, small, large)
        if earlier:
            is_same &= earlier[-1].has_first_tensors and places == [w.places for w in watches]
            record = record._replace(number=earlier[-1].number + 1, has_first_tensors=is_same)
        self._first, self._boundaries = self._first or (step, record), [*earlier[:1], record]

    def _copy_objects(self) -> tuple[dict[str, bytes], dict[str, tuple[int, int]]]:
        small, large = {}, {}
        for part, watch in self._watches.items():
            try:
                small[part.name], packed = pack(part.at_boundary())
                weights, self._packed[part] = part.large_tensors(), packed
                is_alone = self._session.context.world_size == 1
                equal = set(map(id, weights if is_alone else part.averaged_tensors()))
                with hashing_once():
                    watch.mark(weights, packed, equal)
                    large[part.name] = watch.summary(), checksum(packed)
            except NotRescued:
                raise
            except Exception as error:
                raise NotRescued(f"{part.name} cannot be copied at each step: {error!r}") from error
            if (weights or packed) and not self._sees_updates:
                raise NotRescued(f"State has no optimizer, to tell when {part.name} changes")
        if sum(map(len, small.values())) > MAX_RECORD_BYTES:
            name = max(small, key=lambda name: len(small[name]))
            raise NotRescued(f"{name} is too large to be copied at each step")
        return small, large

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
            for watch in self._watches.values():
                watch.before_update()

    def _after_update(self) -> None:
        for watch in self._watches.values():
            watch.after_update()
        self._set_flags()

    def _set_flags(self) -> None:
        for watch in self._watches.values() if self._number == Rescue._count else ():
            watch.set_flags()

    def _wait_for_gpu(self) -> None:
        """Wait for the collectives that this thread has queued, before it takes the lock.

        NCCL's collectives return at once. Without this wait, an update would be queued behind a
        collective that a dead peer never joins, and this rank would be stuck with the lock held.
        """
        if not self._refusal and self._session.context.world_size > 1:
            cuda.wait_for_stream()

    def _check_unchanged(self) -> None:
        for part, watch in self._watches.items():
            if watch.has_changed(trusts_flags=self._is_proven):
                raise NotRescued(f"{part.name} changes before the optimizer's step")

    def _check_tensors(self, by_rank: Sequence[_Record], local: _Record) -> None:
        self._check_unchanged()
        for part in self._parts:
            differs = any(record.large[part.name] != local.large[part.name] for record in by_rank)
            was_equal = self._was_equal.get(part.name, [True])[0]
            if differs or (part.large_tensors() and not was_equal):
                raise NotRescued(f"{part.name} is each rank's own, and too large to record")
            if names := not_finite(dict(part.weights())):
                raise NotRescued(f"{names[0]} is not finite")

    def _stand_in(self, rank: int, local: _Record) -> _Record:
        """Derive the record of a rank that is lost, or was killed before this boundary."""
        missing = f"rank {rank} left no record of the step, and"
        if self._seed is None:
            raise NotRescued(f"{missing} its generators are unknown without steps(seed=...)")
        assert self._step is not None
        for part in self._parts:
            serves = part.can_stand_in(unpack(local.small[part.name], self._packed[part]))
            if not (self._is_known_equal(part, rank, local) if serves is None else serves):
                raise NotRescued(f"{missing} its {part.name} may differ from the others'")
        return local._replace(generators=_generators(self._seed, self._step, rank))

    def _is_known_equal(self, part: Part, rank: int, local: _Record) -> bool:
        """Whether the missing rank's copy of the part is known to equal this rank's copy."""
        assert self._step is not None and self._first
        (first_step, first), name = self._first, part.name
        is_equal, has_equal_buffers = self._was_equal.get(name, (False, False))
        if part.has_buffers and not part.takes_buffers(rank):
            is_constant = first_step < self._step and first.small[name] == local.small[name]
            is_equal &= has_equal_buffers and is_constant
        is_equal &= first.large[name][1] == local.large[name][1]
        return is_equal and part.is_kept_equal and not self._watches[part].has_own_updates

    def _refuse(self, why: str, since: str = "snapshot") -> None:
        """Turn rescues from a peer off for this `State`, and warn once with the reason."""
        if not self._refusal:
            self._refusal, self._watches, self._packed = why, {}, {}
            warn(f"a crash will cost the steps since the last {since}, as {why}.")


def _generators(seed: int | None, step: int, rank: int) -> generators.Generators:
    if seed is None:
        return generators.capture()
    return generators.seeded(generators.after_step(seed, step, rank))


def _fingerprints(part: Part, record: _Record) -> Fingerprints:
    small = xxhash.xxh3_64_intdigest(record.small[part.name])
    return Fingerprints(0, small, small) if part.has_buffers else Fingerprints(small, 0, small)
