"""One of a worker's buffers, with what the worker knows of its contents."""

import os
from collections.abc import Mapping
from typing import ClassVar

from relight.runtime.protocol import buffers
from relight.storage.sharing import Cuts
from relight.storage.store import Store


class Buffer:
    name: ClassVar[str] = buffers.NAME
    """What the memory is called in /proc."""
    store: Store
    """The storage of the run that filled the buffer. The worker may since have begun another."""

    def __init__(self) -> None:
        self.fd, self.stamp = buffers.create(self.name), b""
        self.cuts: Mapping[str, Cuts] = {}
        self.sending_s = 0.0
        """The processor time that sending the buffer to other nodes has taken from training."""

    def prepare(self, store: Store) -> None:
        """Give the buffer a new stamp, before it is filled again."""
        while not (stamp := buffers.restamp(self.fd)):
            self._take_new_memory()
        self.stamp, self.store, self.cuts = stamp, store, {}

    def _take_new_memory(self) -> None:
        """A restore still has the old memory mapped, and keeps it alive."""
        mapped, self.fd = self.fd, buffers.create(self.name)
        os.close(mapped)
