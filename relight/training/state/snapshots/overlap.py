"""Copies a snapshot beside the next step's forward and backward pass.

Small values are copied at the step boundary. Large tensors stay in place for another thread, and
the optimizer's step waits for that. Some loops change them sooner, so they are hashed before and
after the copy, which is void if they differ.
"""

import copy
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from relight.storage.threads import spawn
from relight.training import contention, cuda, torch_internals
from relight.training.session import VoidSnapshot, Writer, current
from relight.training.state import formats
from relight.training.state.fingerprints import Summaries, checksum, fingerprint
from relight.training.state.parts.part import Part
from relight.training.state.snapshots.boundaries import SMALL_BYTES, Guard
from relight.training.state.trees import leaves

MIN_BYTES = 32 << 20
"""Less is copied about as quickly as a thread is started and waited for."""
GLANCE_BYTES = 64 << 10
"""For each tensor that is watched: this much is copied between two looks at all of them."""


class Roles(NamedTuple):
    """The ids of a snapshot's tensors that need less watching than a weight."""

    moments: Collection[int] = ()
    """Optimizers' own, which nothing edits unseen by torch's count of changes."""
    buffers: Collection[int] = ()
    """Their counts rise whenever DDP overwrites them with equal values."""


class Watch:
    """Tells whether a snapshot's large tensors are still as they were at its boundary."""

    def __init__(self, tensors: Sequence[Any], roles: Roles, known: Summaries) -> None:
        self.tensors, self._roles = tensors, roles
        self._guard = Guard()
        self._guard.mark(tensors)
        self._before = self._read(known)

    def has_changed(self) -> bool:
        return self._guard.has_changed() or self._read(None) != self._before

    def watching(self, write: Writer) -> Writer:
        """The hashes would miss a change that is undone, as when averaged weights are evaluated."""
        unseen_bytes = 0

        def write_piece(stream: Any, data: Any) -> Any:
            nonlocal unseen_bytes
            written = stream.write(data)
            if (unseen_bytes := unseen_bytes + written) >= GLANCE_BYTES * len(self.tensors):
                unseen_bytes = 0
                if self._guard.has_changed():
                    raise VoidSnapshot
            return written

        def watched(stream: Any) -> object:
            proxy: Any = SimpleNamespace(write=partial(write_piece, stream), flush=stream.flush)
            return write(proxy)

        return watched

    def _read(self, known: Summaries | None) -> tuple[list[int], list[int]]:
        def digest(tensor: Any) -> int:
            if tensor.is_cpu:
                return fingerprint(tensor, known=known)
            return checksum([tensor])

        counted = (each for each in self.tensors if id(each) not in self._roles.buffers)
        hashed = (each for each in self.tensors if id(each) not in self._roles.moments)
        return list(map(torch_internals.version, counted)), list(map(digest, hashed))


class Overlap:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.is_safe = False
        """Whether the loop was seen to leave the last snapshot's tensors alone until its update."""
        self._session = current()
        self._is_possible = sum(part.watch_updates(self._before_update) for part in parts) > 0
        self._trial: Watch | None = None
        self._copying: Future[None] | None = None
        self._waits_since: float | None = None

    def try_out(self, contents: Any, roles: Roles, known: Summaries) -> None:
        """Learn from a snapshot that is copied at once whether the next could overlap."""
        if self._is_possible and not self.is_safe and self._session.may_overlap:
            tensors = _large_tensors(contents)
            if sum(tensor.nbytes for tensor in tensors) >= MIN_BYTES:
                self._trial = Watch(tensors, roles, known)

    def begin(
        self,
        contents: Mapping[str, Any],
        roles: Roles,
        known: Summaries,
        check: Callable[[], None],
        take: Callable[[dict[str, Writer], Callable[[], float]], None],
    ) -> None:
        """Have another thread `take` the files, and what they cost. `check` runs after the copy."""
        began, self._waits_since = time.monotonic(), None
        watch = Watch(_large_tensors(contents), roles, known)
        files = {
            name: watch.watching(formats.unchecked_writer(name, state))
            for name, state in _copied_but_for(watch.tensors, contents).items()
        }

        def confirm() -> None:
            if watch.has_changed():
                raise VoidSnapshot
            check()

        def run() -> None:
            taken_s = contention.start_measuring(time.thread_time)

            def cost_s() -> float:
                waited_s = time.monotonic() - self._waits_since if self._waits_since else 0
                return stall_s + max(waited_s, taken_s())

            with stream:
                take(ending_with(confirm, files), cost_s)

        device = next((tensor.device for tensor in watch.tensors if tensor.is_cuda), "cpu")
        stream, stall_s = cuda.own_stream(device, after_queued_work=True), time.monotonic() - began
        self._copying = spawn(run)

    def finish(self) -> None:
        """Wait for the copy, and raise what its check raised."""
        self._wait()
        copying, self._copying, self._trial = self._copying, None, None
        try:
            if copying:
                copying.result()
        except VoidSnapshot:
            self.is_safe = self._is_possible = False

    def _before_update(self) -> None:
        self._wait()
        if trial := self._trial:
            self.is_safe = self._is_possible = not trial.has_changed()
            self._trial = None

    def _wait(self) -> None:
        if self._copying:
            self._waits_since = self._waits_since or time.monotonic()
            wait([self._copying])


def ending_with(check: Callable[[], None], files: Mapping[str, Writer]) -> dict[str, Writer]:
    """The files, with a check in the last one's writer, so that an error voids the save."""
    *_, last = files

    def write_last(stream: Any) -> None:
        files[last](stream)
        check()

    return {**files, last: write_last}


def _tensors(contents: Any) -> list[Any]:
    torch = sys.modules.get("torch")
    return [leaf for _, leaf in leaves(contents) if torch and torch.is_tensor(leaf)]


def _large_tensors(contents: Any) -> list[Any]:
    def is_large(tensor: Any) -> bool:
        is_plain = tensor.layout == sys.modules["torch"].strided and not (
            tensor.is_meta or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
        )
        return is_plain and tensor.untyped_storage().nbytes() > SMALL_BYTES

    return list(filter(is_large, _tensors(contents)))


def _copied_but_for(tensors: Sequence[Any], contents: Mapping[str, Any]) -> Mapping[str, Any]:
    with_history = [tensor for tensor in _tensors(contents) if not tensor.is_leaf]
    done = {id(tensor): tensor.detach().clone().requires_grad_() for tensor in with_history}
    return copy.deepcopy(contents, done | {id(tensor): tensor for tensor in tensors})
