"""What the owner knows about the cluster's nodes, kept fresh by a thread so that no call waits."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from relight.tasks import connection
from relight.tasks.driver import Driver
from relight.tasks.worker.messages import Notice

NOTICES_S = 0.08
SURVEY_S = 0.25
PROBE_S = 0.5
UNSTATED_DEADLINE_S = 120
NOTICE_LINGERS_S = 30
"""A node that is still there this long after its deadline is used again."""


@dataclass(frozen=True, slots=True)
class Machine:
    id: str
    host: str
    address: str
    port: int
    total: dict[str, float]
    free: dict[str, float]


class Cluster:
    def __init__(self, driver: Driver, wake: Callable[[], None]) -> None:
        self.machines: dict[str, Machine] = {}
        """The nodes that Ray thinks alive, less those that we know are not."""
        self.warned: dict[str, Notice] = {}
        self._driver, self._wake = driver, wake
        self._suspects: set[str] = set()
        self._lock = threading.Lock()
        self._closed = False
        self._asked = threading.Event()
        self._waiters: list[threading.Event] = []
        self._thread = threading.Thread(target=self._keep_surveying, daemon=True)
        self._thread.start()
        self.refresh()

    def warn(self, node_id: str, notice: Notice) -> None:
        with self._lock:
            known = self.warned.get(node_id)
            if not known or notice.deadline < known.deadline:
                self.warned = {**self.warned, node_id: notice}
                self._wake()

    def suspect(self, node_id: str) -> None:
        """Leave the node out until its raylet answers: Ray takes 15 to 65 s to give it up."""
        self._suspects.add(node_id)
        self.refresh()

    def refresh(self) -> None:
        self._waiters.append(done := threading.Event())
        self._asked.set()
        done.wait(5)

    def close(self) -> None:
        self._closed = True
        self._asked.set()
        self._thread.join(2)

    def _keep_surveying(self) -> None:
        due_at = 0.0
        while not self._closed:
            self._asked.clear()
            waiters = [self._waiters.pop() for _ in range(len(self._waiters))]
            try:
                if waiters or time.monotonic() >= due_at:
                    self._survey()
                    due_at = time.monotonic() + SURVEY_S * max(1, len(self.machines) / 50)
                else:
                    self._read_notices()
            except Exception:
                logging.getLogger(__name__).debug("The cluster did not answer", exc_info=True)
            for waiter in waiters:
                waiter.set()
            self._asked.wait(NOTICES_S)

    def _survey(self) -> None:
        machines = {}
        for machine in self._driver.call("machines"):
            if machine.id in self._suspects:
                if not connection.answers(machine.address, machine.port, PROBE_S):
                    continue
                self._suspects.remove(machine.id)
            machines[machine.id] = machine
        self._read_notices()
        self.machines = machines

    def _read_notices(self) -> None:
        now, (draining, posted) = time.time(), self._driver.call("notices")
        for node_id, deadline in draining.items():
            self.warn(node_id, Notice(deadline or now + UNSTATED_DEADLINE_S, "Ray's drain"))
        for node_id, deadline in posted.items():
            if now < deadline + NOTICE_LINGERS_S:
                self.warn(node_id, Notice(deadline, "relight drain"))
            else:
                self._driver.call("remove_notice", node_id)
        with self._lock:
            self.warned = {
                node_id: notice
                for node_id, notice in self.warned.items()
                if node_id in draining or now < notice.deadline + NOTICE_LINGERS_S
            }
