"""All that a run holds in Ray. It is set up with the first attempt, and released as one."""

from contextlib import ExitStack

from relight.tasks import causes, connection, shipping
from relight.tasks.datasets import Datasets
from relight.tasks.embedded import ray_head
from relight.tasks.group import Group
from relight.tasks.owner import Owner
from relight.tasks.policies import Policies
from relight.tasks.sizing import Sizing


class Fleet:
    group: Group
    sizing: Sizing
    datasets: Datasets

    def __init__(self, owner: Owner, policies: Policies) -> None:
        self.policies = policies
        self._owner = owner
        self._code: bytes | None = None
        self._held = ExitStack()
        self._is_open = False

    def check(self) -> None:
        """Do all that can be refused without leaving a trace."""
        job = self._owner.job
        connection.check_reachable(job.cluster)
        # An embedded Ray is on this machine, so its trainers use the folder where it is.
        self._code = None if job.cluster == "local" else shipping.pack(job)

    def open(self) -> None:
        if self._is_open:
            return
        owner, job, held = self._owner, self._owner.job, self._held
        owner.wait_for("Ray to start" if job.cluster == "local" else f"Ray at {job.cluster}")
        if job.cluster == "local":
            held.callback((head := ray_head.start(job)).stop)
            address = head.address("The embedded Ray", owner.check)
            held.enter_context(connection.connected(address, embedded=True))
        else:
            held.enter_context(connection.connected(job.cluster))
            if owner.log.term:
                connection.evict_earlier_owners(owner.log.run.url, owner.log.term)
        self.group = Group(job, owner.log, owner.inbox, self._code)
        held.callback(self.group.close)
        self.sizing = Sizing(owner, self.group, self.policies)
        held.callback(self.sizing.withdraw)
        self.datasets = Datasets(job)
        held.callback(self.datasets.close)
        owner.stacks = self._stacks
        self._is_open = True

    def close(self) -> None:
        self._held.close()

    def _stacks(self) -> str:
        stacks = self.group.stacks(wake=False)
        return causes.describe_stacks(stacks) or "The run has no trainers at the moment."
