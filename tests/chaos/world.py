"""What the faults strike: a served job on several raylets, with its runs on MinIO."""

import os
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import ray
from prefect.settings import PREFECT_API_URL, temporary_settings

import relight
from relight.flows import recover
from relight.schema.errors import RunNotFound
from relight.storage.store import Store
from tests.prefect_server import PrefectServer
from tests.project import Project
from tests.ray_cluster import RayCluster
from tests.s3 import FaultProxy, free_port, minio_server
from tests.served import Served
from tests.waiting import is_alive, kill_family, until

MIN_NODES, MAX_NODES = 2, 4
MAX_WORKERS = 3
SEAT, BENCH = {"seat": 1}, {"bench": 1}
"""What each raylet has room for: one trainer, and one evaluation."""
LEASE_S = 6
STALL_S = 8
TEND_S = 1
LOOK_S = 0.3
"""Reading the run all the time would take a core from it."""


class World(ExitStack):
    """Only the job goes through the proxy, so the harness always sees what is really stored."""

    def __init__(self):
        super().__init__()
        self.s3 = self.enter_context(minio_server())
        os.environ.update(self.s3.env)
        self.proxy = self.enter_context(FaultProxy(self.s3))
        self._port = free_port()
        self._start_ray()
        self.prefect = self.enter_context(PrefectServer())
        self.prefect_is_up = True
        self.enter_context(temporary_settings({PREFECT_API_URL: self.prefect.url}))
        self.callback(ray.shutdown)
        self.doomed = set()
        """The names of the raylets that have had a notice."""
        self._adding = threading.Lock()
        self.replace_nodes()

    def nodes(self):
        """The raylets that have joined and still run."""
        names = {node["NodeName"] for node in ray.nodes() if node["Alive"]}
        return [raylet for raylet in self._raylets() if raylet.name in names]

    def has_idle_newcomer(self, run):
        """Whether a raylet that may stay has yet to be in any of the run's attempts."""
        used = {node for attempt in run.attempts for node in attempt.nodes}
        known = {node["NodeName"] for node in ray.nodes() if node["NodeID"] in used}
        return any(raylet.name not in known | self.doomed for raylet in self._raylets())

    def add_node(self):
        with self._adding:
            return len(self._raylets()) < MAX_NODES and self.cluster.add_node(SEAT | BENCH)

    def replace_nodes(self):
        """What an autoscaler would do."""
        with self._adding:
            staying = [raylet for raylet in self._raylets() if raylet.name not in self.doomed]
            for _ in range(MIN_NODES - len(staying)):
                self.cluster.add_node(SEAT | BENCH)

    def replace_head(self):
        """Kill it, and start a new cluster at its address."""
        with self._adding:
            ray.shutdown()
            kill_family(self.cluster.head._process.pid)
            self.cluster.remove_nodes()
            self._start_ray()

    def _start_ray(self):
        self.cluster = self.enter_context(RayCluster(num_cpus=0, gcs_server_port=self._port))
        ray.init(self.cluster.address, log_to_driver=False, logging_level="ERROR")

    def _raylets(self):
        return [raylet for raylet in self.cluster.raylets if raylet.process.poll() is None]


class Trial(Project):
    """One run of the job, as a deployment, with somebody who resumes it after a cancel."""

    def __init__(self, world, folder, *, steps, elastic, ballast_mb):
        super().__init__(folder, world.cluster.address, world.prefect.url)
        self.world, self.steps_in_all, self.elastic = world, steps, elastic
        self.storage = world.s3.new_bucket()
        self.bucket = self.storage.removeprefix("s3://")
        self._store = Store(self.storage)
        self.env |= world.proxy.env
        self.strikes = []
        code, dropout = Path(__file__).with_name("job") / "train.py", 0 if elastic else 0.2
        sizes = (
            {"min": 1, "max": MAX_WORKERS, "settle_s": 2} if elastic else {"min": 2, "spares": 1}
        )
        self.job(
            "",
            entrypoint=f"{code}:train",
            evaluate={"entrypoint": f"{code}:score", "resources": {"CPU": 0, **BENCH}},
            name=self.run_id,
            backend="gloo",
            config={
                "shared": str(self.shared),
                "steps": steps,
                "dropout": dropout,
                "ballast_mb": ballast_mb,
            },
            workers=sizes,
            resources={"CPU": 0, **SEAT},
            checkpoint={"every_s": 1},
            failure={"max_failures_without_progress": None, "stall_timeout_s": STALL_S},
            lease_s=LEASE_S,
        )
        self._served = Served(self, world.prefect)
        self._flow_run = self._served.start(run_id=self.run_id)
        self._tended_at = 0

    def tend(self):
        """Does what the schedule of `relight-recover` does too, but without the minute's wait."""
        if time.monotonic() - self._tended_at < TEND_S:
            return
        self._tended_at = time.monotonic()
        self.world.replace_nodes()
        assert self._served.process.poll() is None, "relight serve has ended"
        run = self.read()
        assert not run or run.status != "ERRORED", f"the run gave up: {run.error}"
        if run and self.world.prefect_is_up:
            with suppress(httpx.HTTPError):  # the server went down meanwhile
                if run.status == "CRASHED":
                    assert not run.error or run.error.kind == "owner", run.error.traceback
                    self.recover()
                elif run.status == "ABORTED" and not self._is_on_its_way(run):
                    self._flow_run = self._served.start(run_id=self.run_id)

    def recover(self):
        recover([self.storage], max_recoveries=100, return_state=True)

    def until(self, condition, what="the run"):
        def look(run):
            if not (found := condition(run)):
                self.tend()
                time.sleep(LOOK_S)
            return found

        return super().until(look, what)

    def read(self, run_id=None):
        with suppress(RunNotFound):
            return relight.read_run(self._store, run_id or self.run_id)

    def trainers(self):
        """The first notes of the newest attempt's trainers that are alive."""
        notes = self.notes("restored")
        newest = max(note["attempt"] for note in notes)
        return [note for note in notes if note["attempt"] == newest and is_alive(note["pid"])]

    def forked(self):
        """The ids of the trainers that are alive, also those that have yet to restore."""
        return [note["pid"] for note in self.notes("forked") if is_alive(note["pid"])]

    def unbroken(self):
        """The same job again, with no fault."""
        run_id = f"unbroken-{uuid.uuid4().hex[:8]}"
        self._served.start(run_id=run_id)
        return until(lambda: (run := self.read(run_id)) and run.ended_at and run, run_id)

    def _is_on_its_way(self, run):
        if self._flow_run == run.trained_by.flow_run_id:
            return False
        return self.world.prefect.state(self._flow_run) in ("SCHEDULED", "PENDING", "RUNNING")
