"""What the faults strike: a served job and its runs, with somebody who keeps them going."""

import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

import relight
from relight.errors import RunNotFound
from relight.flows import recover
from relight.storage.store import Store
from tests.chaos.job.train import STEP_S
from tests.chaos.world import BENCH, SEAT
from tests.project import Project
from tests.served import Served
from tests.waiting import is_alive

JOB = Path(__file__).with_name("job") / "train.py"
MAX_WORKERS = 3
LEASE_S = 6
STALL_S = 8
TEND_S = 1
LOOK_S = 0.3
"""Reading the runs all the time would take a core from them."""
TRIAL_STEPS = 200
LAST_STEPS = 100
"""No fault begins in these, so that there is something left to strike."""


@dataclass(frozen=True)
class Workload:
    workers: dict
    nodes: int = 2
    """At least. Lost ones are replaced."""
    runs: int = 1
    is_sweep: bool = False
    is_sharded: bool = False
    ballast_mb: int = 9
    """That is enough to make uploads multipart."""
    save_every_s: float = 1

    @property
    def is_elastic(self):
        return "max" in self.workers

    @property
    def snapshot_steps(self):
        """The age that the newest snapshot may have: a save's period, and 2 s to take the next."""
        return (self.save_every_s + 2) / STEP_S

    @property
    def spare_steps(self):
        """For the time without faults. An elastic group also trains while each new node starts."""
        return 900 if self.is_elastic else 300


WORKLOADS = {
    "fixed": Workload({"min": 2, "spares": 1}),
    "elastic": Workload({"min": 1, "max": MAX_WORKERS, "settle_s": 2}, save_every_s=3),
    "fsdp2": Workload({"min": 2}, is_sharded=True),
    "sweep": Workload({"min": 2}, nodes=4, is_sweep=True),
    "competing": Workload({"min": 2}, nodes=3, runs=2),
    "large": Workload({"min": 2}, ballast_mb=500, save_every_s=3),
}


class Experiment(Project):
    def __init__(self, world, folder, workload, steps):
        super().__init__(folder, world.cluster.address, world.prefect.url)
        self.world, self.workload, self.strikes = world, workload, []
        self.steps_in_all = TRIAL_STEPS if workload.is_sweep else steps
        self.trials = 2 * steps // TRIAL_STEPS if workload.is_sweep else 0
        self.storage = world.s3.new_bucket()
        self.bucket = self.storage.removeprefix("s3://")
        self.store = Store(self.storage)
        self.env |= world.proxy.env
        self._write_job()
        world.replace_nodes(workload.nodes)
        self._served = Served(self, world.prefect)
        names = (f"{self.run_id}-{letter}" for letter in "ab"[: workload.runs])
        self._flow_runs = {run_id: self._start(run_id) for run_id in names}
        self._tended_at = 0

    def _write_job(self):
        """Its trials differ in a value that the job ignores, so all must end alike."""
        workload = self.workload
        space = {"config.trial": {"grid": list(range(self.trials))}}
        self.job(
            "",
            entrypoint=f"{JOB}:train",
            evaluate={"entrypoint": f"{JOB}:score", "resources": {"CPU": 0, **BENCH}},
            sweep={"metric": "loss", "space": space, "parallel": 2} if self.trials else None,
            name=self.run_id,
            backend="gloo",
            config={
                "shared": str(self.shared),
                "steps": self.steps_in_all,
                "is_elastic": workload.is_elastic,
                "is_sharded": workload.is_sharded,
                "ballast_mb": workload.ballast_mb,
            },
            workers=workload.workers,
            resources={"CPU": 0, **SEAT},
            checkpoint={"every_s": workload.save_every_s},
            failure={"max_failures_without_progress": None, "stall_timeout_s": STALL_S},
            lease_s=LEASE_S,
        )

    def started(self):
        """The sweep or the runs that have a flow run of their own, as far as they are stored."""
        return list(filter(None, map(self.read, self._flow_runs)))

    def runs(self, *, ended=True):
        """Those that train. Without `ended`, a sweep's finished trials are left out."""
        if not self.workload.is_sweep:
            return self.started()
        trials = (trial for sweep in self.started() for trial in sweep.trials)
        ids = [trial.run_id for trial in trials if ended or trial.status != "FINISHED"]
        return list(filter(None, map(self.read, ids)))

    def is_near_its_end(self):
        if self.workload.is_sweep:
            return len(self.started()[0].trials) == self.trials
        return all(run.step >= self.steps_in_all - LAST_STEPS for run in self.runs())

    def is_finished(self):
        return [run.status for run in self.started()] == ["FINISHED"] * self.workload.runs

    def strikes_at(self, run):
        return [strike for strike in self.strikes if strike.run in (None, run.run_id, run.sweep)]

    def tend(self):
        """Does what the schedule of `relight-recover` does too, but without the minute's wait."""
        if time.monotonic() - self._tended_at < TEND_S:
            return
        self._tended_at = time.monotonic()
        self.world.replace_nodes(self.workload.nodes)
        assert self._served.process.poll() is None, "relight serve has ended"
        for run in self.started():
            for each in (run, *run.trials):
                assert each.status != "ERRORED", f"{each.run_id} gave up: {each.error}"
            if self.world.prefect_is_up:
                with suppress(httpx.HTTPError):  # the server went down meanwhile
                    self._revive(run)

    def recover(self):
        recover([self.storage], max_recoveries=100, return_state=True)

    def tend_until(self, condition, what, timeout_s=120):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            self.tend()
            time.sleep(LOOK_S)

    def read(self, run_id):
        with suppress(RunNotFound):
            return relight.read_run(self.store, run_id)

    def trainers(self):
        """The first notes of the trainers that are alive, in each run's newest attempt."""
        notes = sorted(self.notes("restored"), key=lambda note: note["attempt"])
        newest = {note["run"]: note["attempt"] for note in notes}
        return [n for n in notes if n["attempt"] == newest[n["run"]] and is_alive(n["pid"])]

    def forked(self, run_id):
        """The ids of the trainers that are alive, also those that have yet to restore."""
        return [note["pid"] for note in self.notes("forked", run=run_id) if is_alive(note["pid"])]

    def unbroken(self):
        """One run of the same job, with no fault."""
        run_id = f"unbroken-{uuid.uuid4().hex[:8]}"
        self.cli("run", "job.yaml", "--run-id", run_id, "--set=sweep=null", "--set=evaluate=null")
        return self.read(run_id)

    def _start(self, run_id):
        flow = "relight-sweep" if self.workload.is_sweep else "relight-train"
        return self._served.start(flow, run_id=run_id)

    def _revive(self, run):
        if run.status == "CRASHED":
            assert not run.error or run.error.kind == "owner", run.error.traceback
            self.recover()
        elif run.status == "ABORTED" and not self._is_on_its_way(run):
            self._flow_runs[run.run_id] = self._start(run.run_id)

    def _is_on_its_way(self, run):
        if (flow_run := self._flow_runs[run.run_id]) == run.trained_by.flow_run_id:
            return False
        return self.world.prefect.state(flow_run) in ("SCHEDULED", "PENDING", "RUNNING")
