"""A connection to Ray and the workers that are held through it.

A run has one to itself. A sweep has one for each trial that may run at once, and hands it from
trial to trial, so that only the first waits for workers to start and to import their libraries.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from relight import bounds
from relight.errors import ClusterLost, RelightError, Replaced
from relight.job.model import Job
from relight.runtime.cluster import connection
from relight.runtime.cluster.connection import Driver, SharedHead
from relight.runtime.cluster.group.worker_group import WorkerGroup
from relight.runtime.cluster.nodes import NodeMonitor
from relight.runtime.cluster.reservations import Reservations
from relight.runtime.controller.cancel import Cancel
from relight.runtime.controller.loop import Inbox


class WorkerPool:
    def __init__(self, url: str, term: int, inbox: Inbox, head: SharedHead | None = None) -> None:
        """`url` and `term` name the pool's reservations, so a later controller can free them."""
        self.inbox = inbox
        self.group: WorkerGroup | None = None
        self._driver: Driver | None = None
        self._url, self._term, self._head = url, term, head
        self._held = ExitStack()

    def connect(
        self, job: Job, cancel: Cancel, wait_for: Callable[[str], None]
    ) -> tuple[Driver, WorkerGroup]:
        """Return the connection and the group, made anew if there are none or they are lost."""
        if (before := self._driver) and self.group and not before.lost:
            return before, self.group
        self.close()
        if before and not job.starts_ray:
            self._held.callback((driver := self._rejoin(job, before, cancel, wait_for)).close)
        else:
            if before and self._head:
                self._head.replace(before.address)
            wait_for("Ray to start" if job.starts_ray else f"Ray at {job.cluster}")
            driver = connection.join(job, self._held, self.wake, cancel.check, self._head)
        self._held.callback((monitor := NodeMonitor(driver, self.wake)).close)
        group = WorkerGroup(monitor, Reservations(driver, self._url, self._term), self.inbox)
        self._held.callback(group.close)
        if self._term and not job.starts_ray:
            with suppress(ClusterLost):  # the run learns of the loss with its next events
                group.reservations.evict_earlier_owners()
        self._driver, self.group = driver, group
        return driver, group

    def wake(self) -> None:
        self.inbox.put(None)

    def close(self) -> None:
        self.group = None
        self._held.close()

    def _rejoin(
        self, job: Job, before: Driver, cancel: Cancel, wait_for: Callable[[str], None]
    ) -> Driver:
        """Wait until a cluster answers at the lost cluster's address, and connect to it."""
        timeout_s = job.failure.start_timeout_s
        if connection.own_address():
            raise ClusterLost(
                f"{before.lost}, and a connection that this program made itself cannot be made "
                "again. Resume the run once Ray is back, or leave `ray.init` to relight."
            )
        deadline, problem = time.monotonic() + timeout_s, "No head answers there"

        def check() -> None:
            cancel.check()
            if time.monotonic() > deadline:
                raise ClusterLost(
                    f"{before.lost}, and no cluster could be joined at {before.address} within "
                    f"{timeout_s:g} s. {problem}. Start Ray and resume the run, or raise "
                    "failure.start_timeout_s."
                )

        what = f"Ray to answer at {before.address} again (for up to {timeout_s:g} s)"
        wait_for(what)
        while True:
            cancel.sleep(bounds.HEAD_PROBE_S)
            check()
            if connection.answers(*connection.host_and_port(before.address), bounds.HEAD_PROBE_S):
                problem = "A head answers, but this machine may have no raylet"
                with ExitStack() as unless_joined:
                    unless_joined.callback((driver := Driver(self.wake)).close)
                    try:
                        driver.connect(before.address, check, embedded=False)
                    except (Replaced, ClusterLost):
                        raise
                    except RelightError as error:
                        problem = str(error).rstrip(".")
                    else:
                        unless_joined.pop_all()
                        return driver
