"""Synchronises relight's work with the GPU's streams, without importing torch or starting CUDA."""

import functools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def wait_for_stream() -> None:
    """Wait for the kernels and collectives that this thread has queued."""
    if cuda := _cuda_if_started():
        cuda.current_stream().synchronize()


def wait_for_device() -> None:
    """Wait for all of the work that is queued on the GPU, and raise any error in that work."""
    if cuda := _cuda_if_started():
        cuda.synchronize()


def own_stream(device: Any, *, after_queued_work: bool) -> AbstractContextManager[Any]:
    """Return a context in which copies to and from `device` use a new CUDA stream.

    Unless they are to run `after_queued_work`, the copies go ahead even while the current stream is
    stuck in a collective.
    """
    if not (cuda := _cuda_if_started()) or str(device) == "cpu":
        return nullcontext()
    stream = cuda.Stream(device)
    if after_queued_work:
        stream.wait_stream(cuda.current_stream(device))
    context: AbstractContextManager[Any] = cuda.stream(stream)
    return context


class Readback:
    """Brings tensors to the host without making the caller wait for the GPU."""

    def __init__(self) -> None:
        self._copies: list[Any] = []

    @property
    def has_begun(self) -> bool:
        return bool(self._copies)

    def start(self, tensor: Any) -> Any:
        """Start a copy to the host and return it. Its value is valid once `then` calls back."""
        cuda, copy = _cuda_if_started(), tensor.detach().to("cpu", non_blocking=True)
        self._copies.append(event := cuda.Event(blocking=True))
        event.record(cuda.current_stream(tensor.device))
        return copy

    def then(self, action: Callable[[], object]) -> None:
        """Call `action` on another thread, when the copies are done."""

        def wait_and_act() -> None:
            for event in self._copies:
                event.synchronize()  # A GPU error is raised in the main thread too.
            action()

        _readback_thread().submit(wait_and_act)


@functools.cache
def _readback_thread() -> ThreadPoolExecutor:
    """Return the one readback thread. It keeps reports in order, and Python joins it at exit."""
    return ThreadPoolExecutor(1, "relight-readback")


def _cuda_if_started() -> Any:
    """Return `torch.cuda` if this process has initialised CUDA, and otherwise None."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and cuda.is_initialized() else None
