"""The saves that are not committed yet. No I/O.

They belong to the run and not to an attempt: a whole save can be restored from the workers' memory,
so the next attempt need not wait for its upload.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import reduce

from relight.schema.attempt import RescuedFrom
from relight.schema.metrics import merged
from relight.schema.run import Commit, File
from relight.tasks.protocol import messages as m


@dataclass(eq=False)
class Save:
    step: int
    attempt: int
    folder: str | None
    missing: set[int]
    """The ranks that have yet to offer their part."""
    rescued_from: RescuedFrom | None = None
    offers: dict[int, m.Offer] = field(default_factory=dict)
    files: dict[str, tuple[File, int]] = field(default_factory=dict)
    """Each with the rank that uploads it."""
    uploading: set[str] = field(default_factory=set)
    """Workers, by their ids."""
    holders: dict[str, m.Holder] = field(default_factory=dict)
    """By worker."""
    is_given_up: bool = False
    """By one of the ranks. The save stays listed until the others have offered their parts."""
    upload_cost_s: float = 0

    @property
    def is_whole(self) -> bool:
        return not (self.missing or self.is_given_up)

    @property
    def is_stored(self) -> bool:
        return self.is_whole and not self.uploading

    @property
    def cost_s(self) -> float:
        return max(part.stall_s for part in self.offers.values()) + self.upload_cost_s

    def as_commit(self) -> Commit:
        offers = [self.offers[rank] for rank in sorted(self.offers, reverse=True)]
        return Commit(
            step=self.step,
            attempt=self.attempt,
            metrics=reduce(merged, [part.metrics for part in offers]),
            folder=self.folder,
            url=offers[0].url or "",
            files=tuple(file for _, (file, _) in sorted(self.files.items())),
            rescued_from=self.rescued_from,
        )


class PendingSaves:
    """Saves are committed one at a time, in the order in which they were first offered."""

    def __init__(self) -> None:
        self.saves: dict[Hashable, Save] = {}
        """Those that are not being committed yet."""
        self.writing: Save | None = None
        self.committed: Save | None = None
        """The last. Its workers may still have it in memory."""
        self.dropped: deque[Save] = deque()
        """For the attempt to take and account for."""
        self.needs_sweep = False
        self._uploads: dict[tuple[str, int], Save] = {}

    @property
    def is_idle(self) -> bool:
        return not (self.saves or self.writing)

    @property
    def newest(self) -> Save | None:
        """The last whole save that is not committed yet."""
        return next((save for save in reversed(self.saves.values()) if save.is_whole), self.writing)

    @property
    def uploaders(self) -> frozenset[str]:
        return frozenset(worker for worker, _ in self._uploads)

    def expect_upload(self, save: Save, worker: str, serial: int) -> None:
        save.uploading.add(worker)
        self._uploads[worker, serial] = save

    def hear(self, worker: str, news: m.News) -> None:
        match news:
            case m.Uploaded(serial, cost_s) if save := self._uploads.pop((worker, serial), None):
                save.uploading.discard(worker)
                save.upload_cost_s = max(save.upload_cost_s, cost_s)
            case m.Displaced(serial) if save := self._uploads.pop((worker, serial), None):
                save.uploading.discard(worker)
                save.is_given_up = True
            case m.Failed(error) if error.kind in ("storage", "bug"):
                self.lose(worker)
            case m.Lost() | m.Abandoned():
                self.lose(worker)

    def lose(self, worker: str) -> bool:
        """Wait for no more uploads from this worker. True if that costs a save."""
        self._uploads = {key: save for key, save in self._uploads.items() if key[0] != worker}
        return self.drop(lambda save: worker in save.uploading)

    def forget_holders(self, but: Collection[str]) -> None:
        """Other workers are gone unless they upload, and a restore would wait for their answer."""
        kept = self.uploaders.union(but)
        for save in filter(None, (*self.saves.values(), self.writing, self.committed)):
            save.holders = {worker: at for worker, at in save.holders.items() if worker in kept}

    def drop(self, is_doomed: Callable[[Save], bool]) -> bool:
        doomed = [key for key, save in self.saves.items() if is_doomed(save)]
        self.dropped += map(self.saves.pop, doomed)
        self.needs_sweep |= bool(doomed)
        return bool(doomed)

    def begin_commit(self) -> Save | None:
        """The next save to write to the log, if it is stored and the one before is written."""
        if self.saves and not self.writing and self.saves[key := next(iter(self.saves))].is_stored:
            self.writing = self.saves.pop(key)
            return self.writing
        return None

    def end_commit(self) -> Save:
        assert self.writing
        self.committed, self.writing = self.writing, None
        return self.committed

    def begin_sweep(self) -> frozenset[str]:
        """The folders to spare. One that a dropped save still uploads to needs another sweep."""
        wanted = {*self.saves.values(), *filter(None, [self.writing])}
        uploading = set(self._uploads.values())
        self.needs_sweep = bool(uploading - wanted)
        return frozenset(save.folder for save in wanted | uploading if save.folder)
