"""All that a run holds in Ray. It is set up with the first attempt, and released as one."""

import time
from contextlib import ExitStack, suppress

from relight.schema.errors import RelightError, Replaced
from relight.tasks import causes, connection
from relight.tasks.code import Code, read_code
from relight.tasks.datasets import Datasets
from relight.tasks.driver import PROBE_S, ClusterLost, Driver
from relight.tasks.embedded import ray_head
from relight.tasks.group import Group
from relight.tasks.owner import Owner
from relight.tasks.policies import Policies
from relight.tasks.sizing import Sizing


class Fleet:
    code: Code
    group: Group
    sizing: Sizing
    datasets: Datasets

    def __init__(self, owner: Owner, policies: Policies) -> None:
        self.policies = policies
        self._owner = owner
        self._held = ExitStack()
        self._driver: Driver | None = None

    def check(self) -> None:
        """Do all that can be refused without leaving a trace."""
        connection.check_reachable(self._owner.job.cluster)
        self.code = read_code(self._owner.job)

    def open(self) -> None:
        """Join the cluster, unless that is done and the cluster is still there."""
        owner, job, held, before = self._owner, self._owner.job, self._held, self._driver
        if before and not before.lost:
            return
        self.close()
        if job.cluster == "local":
            owner.wait_for("Ray to start")
            held.callback((head := ray_head.start(job)).stop)
            held.callback((driver := Driver(owner.inbox.put)).close)
            address = head.address("The embedded Ray", owner.check)
            driver.connect(address, owner.check, embedded=True)
        elif before:
            held.callback((driver := self._rejoin(before)).close)
        else:
            owner.wait_for(f"Ray at {job.cluster}")
            held.callback((driver := Driver(owner.inbox.put)).close)
            driver.connect(job.cluster, owner.check, embedded=False)
        self._driver = driver
        self.group = Group(job, owner.log, owner.inbox, self.code, driver)
        held.callback(self.group.close)
        if owner.log.term and job.cluster != "local":
            with suppress(ClusterLost):  # gathering the workers meets that too, and waits
                self.group.reservations.evict_earlier_owners()
        self.sizing = Sizing(owner, self.group, self.policies)
        held.callback(self.sizing.withdraw)
        self.datasets = Datasets(job, driver)
        held.callback(self.datasets.close)
        owner.stacks = self._stacks

    def close(self) -> None:
        self._held.close()

    def _rejoin(self, before: Driver) -> Driver:
        """A new connection, once a cluster answers where the lost one was."""
        owner, timeout_s = self._owner, self._owner.job.failure.start_timeout_s
        if connection.own_address():
            raise ClusterLost(
                f"{before.lost}, and a connection that this program made itself cannot be made "
                "again. Resume the run once Ray is back, or leave `ray.init` to relight."
            )
        deadline, problem = time.monotonic() + timeout_s, "No head answers there"

        def check() -> None:
            owner.check()
            if time.monotonic() > deadline:
                raise ClusterLost(
                    f"{before.lost}, and no cluster could be joined at {before.address} within "
                    f"{timeout_s:g} s. {problem}. Start Ray and resume the run, or raise "
                    "failure.start_timeout_s."
                )

        what = f"Ray to answer at {before.address} again (for up to {timeout_s:g} s)"
        while True:
            owner.sleep(PROBE_S, what)
            check()
            if connection.answers(*connection.host_and_port(before.address), PROBE_S):
                problem = "A head answers, but this machine may have no raylet"
                with ExitStack() as unless_joined:
                    unless_joined.callback((driver := Driver(owner.inbox.put)).close)
                    try:
                        driver.connect(before.address, check, embedded=False)
                    except (Replaced, ClusterLost):
                        raise
                    except RelightError as error:
                        problem = str(error).rstrip(".")
                    else:
                        unless_joined.pop_all()
                        return driver

    def _stacks(self) -> str:
        stacks = self.group.stacks(wake=False)
        return causes.describe_stacks(stacks) or "The run has no trainers at the moment."
