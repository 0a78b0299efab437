"""Takes the objects at a step boundary, for a checkpoint or for a snapshot in memory."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from relight.training import generators
from relight.training.session import Writer, current, rank_file
from relight.training.state import formats
from relight.training.state.checks import divergence
from relight.training.state.fingerprints import Summaries
from relight.training.state.manifest import GENERATORS, Fingerprints, files_to_write
from relight.training.state.parts.part import Part, Snapshot
from relight.training.state.position import Position
from relight.training.state.snapshots.overlap import Overlap, Roles, ending_with
from relight.training.state.trees import leaves

if TYPE_CHECKING:
    from relight.training.state.checks.replicas import Replicas

ByRank = Sequence[Mapping[str, Fingerprints]]


class Request(NamedTuple):
    """What the program has asked of a step's save."""

    metrics: dict[str, Any]
    last: bool


class Saver:
    def __init__(self, parts: Sequence[Part], last_saved: int, replicas: "Replicas | None") -> None:
        self.on_compared: Callable[[ByRank], None] = lambda by_rank: None
        self._session, self._parts, self.last_saved = current(), parts, last_saved
        self._overlap, self._replicas = Overlap(parts), replicas

    def finish(self) -> None:
        """Wait for a copy that is under way. Raises `Diverged` if that was refused."""
        self._overlap.finish()

    def save(
        self,
        step: int,
        position: Position,
        request: Request | None,
        has_ended: bool,
        upload: bool,
        is_after_loop: bool,
    ) -> bool:
        """Every rank calls this. True if training has ended, on any rank.

        What the program has asked for is never overlapped, since a void copy would lose it.
        """
        self.finish()
        session, rank, began = self._session, self._session.context.rank, time.monotonic()
        metrics, last = request or Request({}, False)
        overlaps = self._overlap.is_safe and session.may_overlap
        snapshots, known = self._snapshots(), Summaries()
        own = {part.name: Fingerprints.of(each, known) for part, each in snapshots.items()}
        # After the loop a program may do as it likes, such as load its best weights on rank 0.
        replicas = None if is_after_loop else self._replicas
        digest = replicas.digest() if replicas else None
        compared_s = time.monotonic() - began
        answers = session.gather((last, own, overlaps, request is not None, digest))
        lasts, by_rank, overlapping, requests, digests = zip(*answers, strict=True)
        if replicas:
            replicas.compare(digests, step)
        if any(requests):
            overlaps, overlapping = False, ()
        self.on_compared(by_rank)
        has_ended |= any(lasts)
        contents = files_to_write(rank, snapshots, by_rank, step, has_ended, position)
        contents[rank_file(rank, GENERATORS)] = generators.capture()
        files = {name: formats.unchecked_writer(name, state) for name, state in contents.items()}
        roles, weights = _roles(snapshots), self._weights(step, contents)

        def take(files: Mapping[str, Writer], cost_s: Callable[[], float]) -> None:
            session.snapshot(files, step, upload, lambda: compared_s + cost_s())
            self.last_saved = step if upload else self.last_saved

        if overlaps:
            self._overlap.begin(contents, roles, known, divergence.check_alone(*weights), take)
            return has_ended
        self._overlap.try_out(contents, roles, known)
        if upload and not any(overlapping):
            refuse_if_diverged = divergence.start_check(*weights)
            session.save(ending_with(refuse_if_diverged, files), step, metrics, sharded=True)
            self.last_saved = step
        else:  # some rank may be past the point where it could join a collective
            began, check = time.monotonic(), divergence.check_alone(*weights)
            take(ending_with(check, files), lambda: time.monotonic() - began)
        return has_ended

    def _snapshots(self) -> dict[Part, Snapshot]:
        snapshots = {part: part.snapshot() for part in self._parts}
        for part, snapshot in snapshots.items():
            formats.check(part.file, snapshot.state)
        return snapshots

    def _weights(self, step: int, contents: Mapping[str, Any]) -> tuple[Any, int, int, bool]:
        """What a check for divergence is given."""
        rank = self._session.context.rank
        is_writer = any(rank_file(rank, p.file) in contents for p in self._parts if p.is_large)
        weights = (weight for part in self._parts for weight in part.weights())
        return weights, step, self.last_saved, is_writer or not rank


def _roles(snapshots: Mapping[Part, Snapshot]) -> Roles:
    moments = [(each.state, each.shards) for part, each in snapshots.items() if part.is_optimizer]
    buffers = [each.buffers for each in snapshots.values()]
    return Roles(*({id(leaf) for _, leaf in leaves(tree)} for tree in (moments, buffers)))
