"""Renews the owner's lease, and watches for a takeover, a cancel or a request for stacks.

The owner rewrites its term's lease file at least once a second. `lease` takes a file that keeps
changing as proof that the owner is alive, and readers get the run's live progress from it.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self

from pydantic import AwareDatetime, ValidationError

from relight import bounds
from relight.errors import Replaced
from relight.run.data import Data
from relight.run.model import Pulse, Status, now
from relight.storage import paths
from relight.storage.best_effort import best_effort
from relight.storage.runlog.log import Log
from relight.storage.store import Store
from relight.storage.threads import spawn

logger = logging.getLogger(__name__)


class Beat(Data):
    """The content of the lease file. `count` goes up with each renewal."""

    count: int
    at: AwareDatetime
    """When the lease was renewed. It is for display: a takeover never trusts another clock."""
    lease_s: float
    pulse: Pulse


def read_beat(store: Store, term: int) -> Beat | None:
    data = store.read(paths.lease(term))
    try:
        return Beat.model_validate_json(data) if data else None
    except ValidationError:
        return None


def note_waiting(store: Store, term: int, what: str) -> None:
    """Record what a submitted run is waiting for, since it has no controller yet to do so."""
    beat = Beat(count=0, at=now(), lease_s=0, pulse=Pulse(waiting_for=what))
    store.renew(paths.lease(term), beat.model_dump_json().encode())


def beat_interval_s(lease_s: float) -> float:
    return min(lease_s / 5, 1)


class Heartbeat:
    """Renews the lease until `stop` is called, the run ends, or another owner takes over.

    The callbacks run on background threads. `on_cancel` and `on_replaced` run at most once.
    """

    def __init__(
        self,
        log: Log,
        *,
        pulse: Callable[[], Pulse] = Pulse,
        on_cancel: Callable[[], None] = lambda: None,
        on_replaced: Callable[[Replaced], None] = lambda error: None,
        stacks: Callable[[], str] = lambda: "The owner is cleaning up the run: it has no trainers.",
    ) -> None:
        assert log.run.owner, "a log begins with its claim"
        self._log = log
        self._lease_s = log.run.owner.lease_s
        self._pulse, self._stacks = pulse, stacks
        self._on_cancel, self._on_replaced = on_cancel, on_replaced
        self._stopped = threading.Event()
        self._store = log.store.within(max(self._lease_s / 3, 2)).until(self._stopped.is_set)
        self._threads = [
            threading.Thread(target=self._repeat, args=[work], name="relight-lease", daemon=True)
            for work in (self._beat, self._listen)  # separate, so a slow read delays no renewal
        ]
        self._count = 0
        self._cancelled = False
        self._answered: bytes | None = None
        self._answering: Future[None] | None = None

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(bounds.HEARTBEAT_STOP_S / len(self._threads))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _repeat(self, work: Callable[[], None]) -> None:
        failing = False
        while not self._stopped.is_set() and self._log.run.status == Status.RUNNING:
            try:
                work()
                failing = False
            except Exception as error:  # survive any error, or the lease would lapse
                if not failing and not self._stopped.is_set():
                    logger.warning(
                        "The heartbeat of run %s failed, and is retried: %s",
                        self._log.run.run_id,
                        error,
                    )
                failing = True
            self._stopped.wait(beat_interval_s(self._lease_s))

    def _beat(self) -> None:
        self._count += 1
        try:
            data = self._encode(self._pulse())
        except Exception:
            logger.debug("The lease is renewed without a pulse", exc_info=True)
            data = self._encode(Pulse())
        self._store.renew(paths.lease(self._log.term), data)

    def _encode(self, pulse: Pulse) -> bytes:
        beat = Beat(count=self._count, at=now(), lease_s=self._lease_s, pulse=pulse)
        return beat.model_dump_json().encode()

    def _listen(self) -> None:
        term = self._log.term
        try:
            self._log.check(self._store)
        except Replaced as error:
            if not self._stopped.is_set():
                self._stopped.set()
                self._on_replaced(error)
            return
        if not self._cancelled and self._store.read(paths.cancel(term)) is not None:
            self._cancelled = True
            self._on_cancel()
        request = self._store.read(paths.stacks_request(term))
        if request not in (None, self._answered) and (
            not self._answering or self._answering.done()
        ):
            self._answering = spawn(lambda: self._answer(request or b""))

    def _answer(self, request: bytes) -> None:
        try:
            text = self._stacks()
        except Exception as error:
            text = f"The controller could not collect the stacks: {error}"
        with best_effort("answer a request for stacks"):
            answer = request + b"\n" + text.encode(errors="backslashreplace")
            self._store.write(paths.stacks_answer(self._log.term), answer, durable=False)
            self._answered = request
