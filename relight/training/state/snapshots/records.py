"""Records a rank's small state at each step boundary, so that another rank can save it later.

A record holds the generators, the buffers and the plain objects, and the worker keeps it. Weights
and optimizer state are too large for that. They stay as they are until the next update begins, so
the record only holds a hash by which ranks can tell that they had the same ones.
"""

import pickle
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from relight import bounds
from relight.training import cuda, generators
from relight.training.session import NotRescued, Recovery, current, warn
from relight.training.state.fingerprints import hashing_once
from relight.training.state.packing import pack
from relight.training.state.parts.part import Part
from relight.training.state.position import Position
from relight.training.state.snapshots.saver import Request
from relight.training.state.snapshots.watch import Summary, Watch
from relight.training.state.step_tracker import Phase, StepTracker
from relight.training.torch_internals import local_piece

MAX_RECORD_BYTES = 4 << 20
MAX_SHARE = 0.05
"""The share of a step's time that making its record may take, on top of `bounds.RECORD_S`."""
SAMPLES = 5


class Record(NamedTuple):
    """What one rank records at a step boundary."""

    position: Position
    request: Request
    generators: generators.Generators
    small: dict[str, bytes]
    """Each part's packed `at_boundary` state, by the part's name."""
    large: dict[str, Summary]
    number: int = 0
    """How many boundaries the step has had before this one."""
    has_first_tensors: bool = True
    """Whether the large tensors are still those of the step's first boundary."""


class Recorder:
    """Makes the records on the main thread, and stops for good if they would not be exact."""

    def __init__(self, parts: Sequence[Part], tracker: StepTracker, watch: Watch) -> None:
        self.step: int | None = None
        """The step of the last boundary, or None if that boundary has no record."""
        self.boundaries: list[Record] = []
        """The records of that step's first boundary and, if it had several, of its last."""
        self.packed: dict[Part, list[Any]] = {}
        """The large tensors that each part's packed state refers to."""
        self.replicas = frozenset(range(current().context.world_size))
        """The ranks that hold the same pieces of all sharded tensors as this rank does."""
        self.refusal: str | None = None
        """Why no more records are made."""
        self.parts, self.tracker, self.watch = parts, tracker, watch
        self._session = current()
        self._marked_step = restored.step if (restored := self._session.restore()) else 0
        self._is_proven = False
        """Whether a step was seen to leave the large tensors alone until its update."""
        self._last: dict[str, bytes] = {}
        self._costs_s, self._marked_at = deque[float](maxlen=SAMPLES), time.monotonic()
        watch.is_marked_each_step = True
        tracker.before_update.append(self._before_update)

    def mark(self, step: int, position: Position, request: Request) -> None:
        """Record a step boundary.

        One step may have several. For example, another follows the code that ends an epoch.
        """
        self._wait_for_gpu()
        is_first, self._marked_step = step != self._marked_step, step
        with self.tracker.at_boundary():
            self.step, self.boundaries = None, [] if is_first else self.boundaries
            if self.refusal or not all(part.is_settled() for part in self.parts):
                return
            began = time.thread_time()
            try:
                self._add_boundary(position, request)
                self._session.record_step(step, pickle.dumps(self.boundaries))
                self.step = step
                if is_first:
                    self._check_cost(time.thread_time() - began)
            except NotRescued as refusal:
                self._refuse(str(refusal))

    def note_omission(self) -> None:
        """Turn rescues and snapshots off, because the loop reads a `DataLoader` by itself.

        A checkpoint may still be exact, if it is taken at the end of the loader's pass.
        """
        self._refuse("a resume from any step would not be exact", since="checkpoint")
        self._session.expect_recovery(Recovery.INEXACT)

    def has_changed(self) -> bool | None:
        """Whether an object differs from the last boundary's record, or None if there is none."""
        if self.refusal or not self._last:
            return None
        # A loader's state changes when it runs out of data, which does not count as training.
        parts = (part for part in self.parts if not part.is_iterable)
        return any(pack(part.at_boundary())[0] != self._last[part.name] for part in parts)

    def check_unchanged(self) -> None:
        """Raise `NotRescued` unless the large tensors are still those of the last boundary."""
        changed = self.watch.changed_part(trusts_flags=self._is_proven)
        if self.refusal:  # The main thread may have refused since, and emptied the watch.
            raise NotRescued(self.refusal)
        if changed:
            raise NotRescued(f"{changed.name} changes before the optimizer's step")

    def _add_boundary(self, position: Position, request: Request) -> None:
        earlier, watch = self.boundaries, self.watch
        places = watch.places() if earlier and not watch.changed_part() else None
        self._last = self._copy_objects()
        watch.set_flags()
        large = {part.name: watch.summary(part) for part in self.parts}
        record = Record(position, request, generators.capture(), self._last, large)
        if earlier:
            is_same = earlier[-1].has_first_tensors and places == watch.places()
            record = record._replace(number=earlier[-1].number + 1, has_first_tensors=is_same)
        self.boundaries = [*earlier[:1], record]

    @hashing_once()
    def _copy_objects(self) -> dict[str, bytes]:
        small, is_alone = {}, self._session.context.world_size == 1
        for part in self.parts:
            try:
                small[part.name], packed = pack(part.at_boundary())
                weights, self.packed[part] = part.large_tensors(), packed
                sharded = self._note_replicas(part, weights)
                equal = weights if is_alone else [*sharded, *part.averaged_tensors()]
                self.watch.mark(part, weights, packed, set(map(id, equal)))
            except NotRescued:
                raise
            except Exception as error:
                raise NotRescued(f"{part.name} cannot be copied at each step: {error!r}") from error
            if (weights or packed) and not self.tracker.sees_updates:
                raise NotRescued(f"State has no optimizer, to tell when {part.name} changes")
        if sum(map(len, small.values())) > MAX_RECORD_BYTES:
            name = max(small, key=lambda name: len(small[name]))
            raise NotRescued(f"{name} is too large to be copied at each step")
        return small

    def _note_replicas(self, part: Part, weights: Sequence[Any]) -> list[Any]:
        """Return the sharded weights, or raise `NotRescued` if no other rank holds their pieces."""
        if not (sharded := [each for each in weights if local_piece(each) is not each]):
            return []
        from relight.training.state.shards import holders

        size = self._session.context.world_size
        for tensor in {(each.device_mesh, each.placements): each for each in sharded}.values():
            self.replicas &= holders(tensor)
            if len(self.replicas) == 1 < size:
                raise NotRescued(f"{part.name} is sharded, and no other rank has the same shard")
            # Ranks outside the mesh may hold other layers, which no record would reveal.
            if tensor.device_mesh.size() < size:
                raise NotRescued(f"{part.name} is sharded over only some of the ranks")
        return sharded

    def _check_cost(self, cost_s: float) -> None:
        step_s, self._marked_at = time.monotonic() - self._marked_at, time.monotonic()
        self._costs_s.append(cost_s)
        least_s = min(self._costs_s)
        if len(self._costs_s) == SAMPLES and least_s > bounds.RECORD_S + MAX_SHARE * step_s:
            raise NotRescued(f"copying the objects at each step took {least_s * 1e3:.0f} ms")

    def _before_update(self) -> None:
        self._session.before_update()
        self._wait_for_gpu()
        is_first = self.step is not None and self.tracker.phase is Phase.BEFORE_UPDATE
        if is_first and not (self._is_proven or self.refusal):
            try:
                self.check_unchanged()
                self._is_proven = True
            except NotRescued as refusal:
                self._refuse(str(refusal))

    def _wait_for_gpu(self) -> None:
        """Wait for the collectives that this thread has queued, before the phase moves on.

        NCCL's collectives return at once. Without this wait, an update would be queued behind a
        collective that a dead peer never joins, and this rank could never be frozen.
        """
        if not self.refusal and self._session.context.world_size > 1:
            cuda.wait_for_stream()

    def _refuse(self, why: str, since: str = "snapshot") -> None:
        """Turn rescues from a peer off for this `State`, and warn once with the reason."""
        if not self.refusal:
            self.refusal, self.packed = why, {}
            self.watch.end_marks()
            warn(f"a crash will cost the steps since the last {since}, as {why}.")
