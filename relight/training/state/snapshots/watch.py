"""Tells which large tensors have changed, without reading them wherever that is possible.

Hashing a large model at each step would take too long. So the `Watch` has torch flag each tensor
that anything asks to write to, and hashes only the tensors that cannot be flagged. From that a
rescue knows that the tensors are still those of the step boundary, and a snapshot knows the hashes
of a frozen model.
"""

import ctypes
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from relight.training import torch_internals
from relight.training.session import current
from relight.training.state.fingerprints import (
    KnownHashes,
    MemoryRange,
    checksum,
    digest,
    hashing_once,
    is_dense,
    place_of,
)
from relight.training.state.parts.part import Part
from relight.training.state.step_tracker import StepTracker
from relight.training.torch_internals import local_piece

HEAD_BYTES = 64


class Summary(NamedTuple):
    """Hashes that are equal on two ranks if a part's large tensors were equal at the boundary."""

    whole: int
    """The hash of the tensors that are not sharded."""
    pieces: int
    """The hash of this rank's pieces of the sharded tensors."""


@dataclass(slots=True)
class _Watched:
    source: Any
    """The program's tensor, which may be sharded."""
    place: MemoryRange
    digest: int = 0
    """The tensor's last hash. Ranks that agree on it are still equal after the same updates."""
    hashed_at: int = 0
    """The number of updates before that hash."""
    version: int = 0
    """torch's count of the tensor's changes at that hash."""
    is_current: bool = False
    """Whether the hash is of the tensor as it was at the boundary."""
    is_flagged: bool = False
    is_updated: bool = False
    is_edited: bool = True
    """Whether anything but an optimizer's step may have written to it since the boundary."""
    is_exported: bool = False
    """Whether some rank has read it in a way that clears its flag, since the boundary."""
    is_steady: bool | None = None
    """True once two hashes with an update between them have agreed. False for good once the tensor
    has changed with no sign of a write, as it does through a pointer that was taken earlier."""

    @property
    def tensor(self) -> Any:
        return local_piece(self.source)

    def may_be_written(self) -> bool:
        is_trusted = self.is_flagged and self.is_steady is not False
        return not (is_trusted and torch_internals.is_unwritten(self.tensor))

    def may_differ(self) -> bool:
        is_moved = place_of(self.tensor) != self.place
        return self.is_edited or self.is_updated or is_moved or self.may_be_written()

    def seems_unchanged(self) -> bool:
        """Whether nothing shows a write since the last hash. Without a flag that is no proof."""
        if self.is_flagged:
            return self.is_current and not self.may_differ()
        return self.is_current and self.version == torch_internals.version(self.source)

    def is_resting(self) -> bool:
        """Whether this is a frozen weight that has no flag, and that steps have left alone.

        A base model on a GPU, or one that is mapped from its file, is too large to be hashed at
        each step. It is hashed whenever it is saved or rescued instead.
        """
        is_candidate = self.is_steady and not self.is_flagged and _is_frozen(self.source)
        return bool(is_candidate) and self.seems_unchanged()

    def rehash(self, updates: int) -> None:
        found = digest(self.tensor)
        if self.is_steady is not False and self.seems_unchanged():
            is_tested = found != self.digest or updates > self.hashed_at
            self.is_steady = found == self.digest if is_tested else self.is_steady
        self.digest, self.hashed_at = found, updates
        self.version, self.is_current = torch_internals.version(self.source), True


class Watch:
    """Watches the large tensors of all parts, from one mark to the next."""

    _count = 0
    """The number of instances. Only the newest sets flags, or an older one would hide writes."""

    def __init__(self, parts: Sequence[Part], tracker: StepTracker) -> None:
        self.is_marked_each_step = False
        """Whether a `Recorder` marks each boundary. If none does, each save is a mark."""
        self._parts, self._tracker = parts, tracker
        self._number = Watch._count = Watch._count + 1
        self._watched: dict[Part, list[_Watched]] = {}
        tracker.before_update.append(self._before_update)
        tracker.after_update.append(self._after_update)

    def mark(
        self, part: Part, weights: Sequence[Any], others: Sequence[Any], equal: Collection[int]
    ) -> None:
        """Note a step boundary. `equal` has the ids of the weights that all replicas update alike.

        The `others`, such as buffers, are hashed each time and never flagged, because a program may
        resize them and torch cannot resize a flagged tensor.
        """
        earlier, watched = {each.place: each for each in self._watched.get(part, ())}, []
        for index, source in enumerate([*weights, *others]):
            place = place_of(local_piece(source))
            each = earlier.pop(place, None) or _Watched(source, place)
            each.source = source
            is_own = each.is_updated and id(source) not in equal
            is_resting = each.is_resting()
            is_wanted = is_own or (each.is_exported and (each.is_updated or not each.is_current))
            if not is_resting and (each.is_edited or is_wanted or each.may_be_written()):
                each.rehash(self._tracker.updates)
            elif each.is_updated:
                each.is_current = False
            each.is_edited = each.is_updated = each.is_exported = False
            # `set_flags` sets the flag if it can. Failing again for a resting weight would be slow.
            each.is_flagged = index < len(weights) and not is_resting
            watched.append(each)
        self._watched = self._watched | {part: watched}

    def note_export(self) -> None:
        """Have the next mark bring all hashes up to date. Every rank calls this.

        `torch.save` and safetensors clear the flags, so the rank that has written a file hashes its
        tensors again. The other ranks must too, or no rescue could see that theirs are equal.
        """
        for each in self._all():
            each.is_exported = True

    def set_flags(self) -> None:
        """Flag the weights. Mark every part first, since tensors may share a storage."""
        for each in self._all():
            may_flag = each.is_flagged and self._number == Watch._count
            tensor = each.tensor
            each.is_flagged = may_flag and (
                torch_internals.is_unwritten(tensor) or torch_internals.flag_writes(tensor)
            )

    def end_marks(self) -> None:
        self.is_marked_each_step, self._watched = False, {}

    @contextmanager
    def hashing(self, *, trusts_flags: bool) -> Iterator[None]:
        """A block for a save or a snapshot, in which `digest` reads each tensor at most once.

        With `trusts_flags`, it reads none whose flag shows no write. A write through a DLPack view
        escapes the flag, so a save that is stored must not trust it.

        The watched hashes are brought up to date too, so that all ranks' are from the same step.
        """
        with hashing_once(self.known_hashes() if trusts_flags else None):
            if current().rescues and not self.is_marked_each_step:
                for part in self._parts:
                    frozen = (each for _, each in part.weights() if _is_frozen(each))
                    self.mark(part, [t for t in frozen if is_dense(local_piece(t))], (), ())
                self.set_flags()
            for each in self._all():
                if each.is_resting() or not each.may_differ():
                    each.rehash(self._tracker.updates)
                    # An unseen change may have come after the boundary.
                    each.is_current = each.is_steady is not False
            yield

    def known_hashes(self) -> KnownHashes:
        """Return the hashes of the tensors that nothing has written to since they were hashed."""
        watched = self._all() if self._number == Watch._count else ()
        steady = (each for each in watched if each.is_steady and each.is_current)
        return {each.place: (each.digest, each.tensor) for each in steady if not each.may_differ()}

    def remember(self, tensors: Sequence[Any]) -> Callable[[], bool]:
        """Return a function that tells whether these tensors have been left alone since now.

        The weights' version counters reveal those that are swapped out and back.
        """

        def marks() -> tuple[int, list[int]]:
            weights = (weight for part in self._parts for _, weight in part.weights())
            return checksum(tensors), list(map(torch_internals.version, weights))

        def is_left_alone() -> bool:
            with hashing_once(self.known_hashes()):
                return marks() == before

        before = marks()
        return is_left_alone

    def changed_part(self, *, trusts_flags: bool = True) -> Part | None:
        """Return a part with a tensor that is not proved to be as it was at the boundary."""
        for part, watched in self._watched.items():
            for each in watched:
                is_in_doubt = each.may_differ() or (each.is_current and not trusts_flags)
                if is_in_doubt and not (each.is_current and digest(each.tensor) == each.digest):
                    return part
        return None

    def summary(self, part: Part) -> Summary:
        """A tensor whose hash is out of date also contributes its first bytes.

        They prove no equality, but they reveal ranks that have drifted apart since their last hash,
        as in local SGD.
        """
        whole, pieces = xxhash.xxh3_64(), xxhash.xxh3_64()
        for each in self._watched[part]:
            hasher = whole if each.tensor is each.source else pieces
            hasher.update(each.digest.to_bytes(8))
            address, size, order = each.place
            if not (each.is_current or order):
                hasher.update(ctypes.string_at(address, min(size, HEAD_BYTES)))
        return Summary(whole.intdigest(), pieces.intdigest())

    def tensors(self) -> list[Any]:
        return [each.tensor for each in self._all()]

    def hashed_tensors(self) -> list[Any]:
        """The tensors hashed at the boundary. They count as unchanged if a change is undone."""
        return [each.tensor for each in self._all() if each.is_current]

    def places(self) -> list[MemoryRange]:
        return [each.place for each in self._all()]

    def _all(self) -> Iterator[_Watched]:
        return (each for watched in self._watched.values() for each in watched)

    def _before_update(self) -> None:
        for each in self._all():
            each.is_edited = each.is_edited or each.may_be_written()

    def _after_update(self) -> None:
        for each in self._all():
            each.is_updated |= each.is_flagged and each.may_be_written()
        self.set_flags()


def _is_frozen(tensor: Any) -> bool:
    return isinstance(tensor, sys.modules["torch"].nn.Parameter) and not tensor.requires_grad
