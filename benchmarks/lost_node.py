"""What a lost node costs a sharded job whose checkpoints are on MinIO, and what its copies cost.

A node is a raylet under relight, and an agent under torchrun. Both have a replacement ready.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import psutil

from benchmarks.figures import Figure
from benchmarks.kills import SAVE_EVERY, VICTIM, first_beyond, kill, victims_steps
from benchmarks.sitting import Sitting
from benchmarks.training import RELIGHT, RUNNERS, TORCHRUN, Size, Training, Workload, gaps_s
from benchmarks.workers import MB, snapshots_mb, status_mb
from relight import list_runs
from tests.ray_cluster import RayCluster
from tests.s3 import S3Server, minio_server
from tests.waiting import kill_family


@dataclass(frozen=True)
class Sharded(Size):
    is_sharded: bool = True
    replicas: int = 1
    """Above 1, this is HSDP."""


FULL = Sharded(layers=5, width=4096, batch=32, load_s=0)
"""1 GB of state. It loads no data, since no cache can spare a new node that time."""
QUICK = replace(FULL, width=1024)
HSDP_LAYERS = 2
"""HSDP has four ranks and twice the copies of the state, so its model is cut to 400 MB."""
LOSE_AFTER = 13, 26
"""A node dies 3.5 and 6.5 steps after the peer's save, which is 5 on average, as by chance."""
WARM_STEPS = 3
SPARE_START_S = 12
NODES, SEATS = 2, 2
NO_COPIES = "relight, no copies"


@dataclass(frozen=True)
class OnMinio(Workload):
    seed: int | None = None
    bucket: str = ""
    checkpoint: dict = field(default_factory=dict)


class Costs(NamedTuple):
    steps_s: list[float]
    losses_s: list[float]
    repeated: list[int]


class TrainingOnMinio(Training):
    def _command(self) -> tuple[list, dict[str, str]]:
        (command, env), workload = super()._command(), self._workload
        if self.system == TORCHRUN:
            config = json.dumps(json.loads(command[-1]) | {"storage": workload.bucket})
            agents = RUNNERS / "under_torchrun_agents.py"
            return [sys.executable, agents, config], env
        job = json.loads((file := self._folder / "job.yaml").read_text())
        changes = {"storage": workload.bucket, "checkpoint": workload.checkpoint}
        file.write_text(json.dumps(job | changes))
        return command, env


def lost_node(sitting: Sitting) -> Iterator[Figure]:
    size, lose_after = (QUICK, LOSE_AFTER[:1]) if sitting.quick else (FULL, LOSE_AFTER)
    sitting.close()
    with minio_server() as minio, mock.patch.dict(os.environ, minio.env):
        theirs = under_torchrun(minio, size, lose_after)
        try:
            with peak_memory(sitting.cluster) as peaks_mb:
                ours = under_relight(sitting, minio, size, lose_after)
            with peak_memory(sitting.cluster):  # so that both runs pay for the sampling
                alone = under_relight(sitting, minio, size, (), peer_copies=0)
            hsdp = replace(size, layers=HSDP_LAYERS, replicas=NODES)
            hybrid = under_relight(sitting, minio, hsdp, lose_after)
        finally:
            sitting.close()

    samples = {RELIGHT: ours.losses_s, TORCHRUN: theirs.losses_s}
    title = "A lost node to one step further than before"
    yield Figure(title, "s", samples, by_mean=True).at_most(1 / 3, TORCHRUN)
    samples = {RELIGHT: ours.repeated, TORCHRUN: theirs.repeated}
    yield Figure("Steps done again under FSDP2", "steps", samples, by_mean=True).within(0, 3)
    samples = {RELIGHT: hybrid.repeated}
    yield Figure("Steps done again under HSDP", "steps", samples, by_mean=True).within(0, 1)
    samples = {RELIGHT: ours.steps_s, NO_COPIES: alone.steps_s}
    yield Figure("A step with copies", "s", samples, by_mean=True).at_most(1.05, NO_COPIES)
    part_mb = 3 * 4 * size.layers * size.width * (size.width + 1) / NODES / MB
    samples = {label: [peak] for label, peak in (peaks_mb | {"one rank's state": part_mb}).items()}
    yield Figure("A worker's peak memory", "MB", samples).within(0, 300)


def under_torchrun(minio: S3Server, size: Sharded, lose_after: Sequence[int]) -> Costs:
    workload = OnMinio(size, SAVE_EVERY, bucket=f"{minio.new_bucket()}/runs")
    with TrainingOnMinio(TORCHRUN, workload) as training:
        steps_s, losses = steady_s(training), []
        for after in lose_after:
            if losses:
                training.process.send_signal(signal.SIGUSR1)
            agent = training.trainer(VICTIM).parent()
            losses.append(kill(training, after, partial(kill_family, agent.pid)))
    print(f"{TORCHRUN}: {losses}")
    return Costs(steps_s, [s for s, _ in losses], [count for _, count in losses])


def under_relight(
    sitting: Sitting, minio: S3Server, size: Sharded, lose_after: Sequence[int], **checkpoint: int
) -> Costs:
    cluster, per_node = sitting.cluster, size.replicas

    def fill_cluster() -> None:
        while len(cluster.raylets) <= NODES:
            cluster.add_node({"seat": SEATS})
        assert all(raylet.id for raylet in cluster.raylets)

    fill_cluster()
    workload = OnMinio(
        size,
        workers={"min": NODES * per_node, "spares": per_node},
        resources={"CPU": 0, "seat": SEATS // per_node},
        cluster=cluster.address,
        prefect_url=sitting.env["PREFECT_API_URL"],
        bucket=f"{minio.new_bucket()}/runs",
        checkpoint=checkpoint,
    )
    with TrainingOnMinio(RELIGHT, workload) as training:
        first_beyond(training, 1)
        steps_s, losses = steady_s(training) if size.replicas == 1 else [], []
        for _ in lose_after:
            # A new node is added only now, since its start would slow the recovery before it.
            if losses or size != FULL:
                fill_cluster()
                training.train_for(SPARE_START_S)
            family = {each.pid for each in training.trainer(NODES * per_node - 1).parents()}
            [node] = [raylet for raylet in cluster.raylets if raylet.process.pid in family]
            losses.append(kill(training, victims_steps(training)[-1].number + 1, node.crash))
            cluster.raylets.remove(node)
        [run] = list_runs(workload.bucket)
    sources = [attempt.restored_from for attempt in run.attempts[1:]]
    print(f"{RELIGHT}, {size.replicas} replicas, {checkpoint}: {losses} from {sources}")
    for attempt in run.attempts[:-1]:
        print(f"  attempt {attempt.number}: {attempt.note}")
    if len(sources) != len(losses):
        raise RuntimeError(f"{len(losses)} lost nodes led to {len(sources)} restarts")
    return Costs(steps_s, [s for s, _ in losses], [count for _, count in losses])


def steady_s(training: Training) -> list[float]:
    """The steps before the first loss, once the first few have warmed the buffers."""
    first_beyond(training, LOSE_AFTER[0] - 1)
    return gaps_s(victims_steps(training)[: LOSE_AFTER[0]])[WARM_STEPS - 1 :]


@contextmanager
def peak_memory(cluster: RayCluster) -> Iterator[dict[str, float]]:
    """Sample every worker and spare. Snapshots and copies count whether or not they are mapped."""
    peaks_mb, done = {"besides its buffers": 0.0, "snapshots and copies": 0.0}, threading.Event()

    def sample(node: psutil.Process) -> None:
        for worker in node.children(recursive=True):
            with suppress(psutil.Error, OSError, KeyError):  # it has just been killed
                if worker.name().startswith("ray::") and worker.parent().name() == "raylet":
                    status = status_mb(worker)
                    sizes_mb = status["VmRSS"] - status["RssShmem"], snapshots_mb(worker)
                    for label, size_mb in zip(peaks_mb, sizes_mb, strict=True):
                        peaks_mb[label] = max(peaks_mb[label], size_mb)

    def watch() -> None:
        while not done.wait(0.5):
            for raylet in list(cluster.raylets):
                with suppress(psutil.Error):
                    sample(psutil.Process(raylet.process.pid))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peaks_mb
    finally:
        done.set()
        thread.join()
    if not all(peaks_mb.values()):
        raise RuntimeError("no worker with a snapshot was seen")
