"""What long runs and many runs cost on MinIO, at full size and at a tenth.

RELIGHT_TEST_MINIO=/path/to/minio python -m benchmarks.growth
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from relight.job.model import Job
from relight.job.sections import Checkpoints
from relight.run.attempt import Progress
from relight.run.events import Point
from relight.run.model import Commit, OwnerInfo, Status, Trial
from relight.run.records import AttemptEnded, AttemptStarted, Claimed, Ended, Tried
from relight.storage import checkpoints
from relight.storage.journal import Journal, read_points
from relight.storage.managing import runs
from relight.storage.metrics import read_metrics
from relight.storage.runlog import lease
from relight.storage.runlog.log import SUMMARY_EVERY, Log
from relight.storage.store import Store
from relight.storage.threads import each
from tests.s3 import FaultProxy, S3Server, minio_server

RESULTS = Path("build/bench/growth.json")
JOB = Job(entrypoint="train.py:train").model_dump(mode="json")


def start(storage: Store, run_id: str, sweep: str | None = None) -> Log:
    claimed = Claimed(owner=OwnerInfo(host="bench", pid=1, flow="train", sweep=sweep), job=JOB)
    log = lease.claim(storage, run_id, lambda run: claimed)
    log.append(AttemptStarted(number=1, workers=2, from_step=0))
    return log


def save(log: Log, step: int) -> None:
    commit = Commit(step=step, attempt=1, url=f"s3://elsewhere/{step}", metrics={"loss": 1 / step})
    checkpoints.commit(log, commit, Progress(), Checkpoints(), pinned=None)


def requests_to_open(server: S3Server, records: int) -> int:
    """The worst case: the run is live, and its summary is as old as it gets."""
    url = server.new_bucket()
    log = start(Store(url, server.options), "long")
    while log.run.log_length < records + SUMMARY_EVERY - 1:
        save(log, log.run.log_length)
    with FaultProxy(server) as proxy:
        run = runs.read_run(url, "long", storage_options=proxy.options)
        assert run.checkpoints == log.run.checkpoints
        return len(proxy.requests)


def seconds_to_list(server: S3Server, count: int) -> float:
    """Finished runs, listed on a new connection. The median of three."""
    url = server.new_bucket()
    storage = Store(url, server.options)

    def finish(number: int) -> None:
        log = start(storage, f"run-{number}")
        save(log, 10)
        log.append(AttemptEnded(outcome="finished"))
        log.append(Ended(status=Status.FINISHED))

    each(finish, range(count), workers=8)
    times = []
    for _ in range(3):
        began = time.perf_counter()
        assert len(runs.list_runs(url, storage_options=server.options)) == count
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def memory_for_points_mb(server: S3Server, count: int) -> float:
    """The most that the resident size grows while points come at 20,000 a second. None is lost."""
    store = Store(server.new_bucket(), server.options).at("run")
    store.probe()
    journal, process = Journal(store, term=0), psutil.Process()
    before = peak = process.memory_info().rss
    for first in range(0, count, 1000):
        steps = range(first, first + 1000)
        journal.add_points(
            Point(1, 0, time.time(), step, {"loss": 1 / (step + 1)}) for step in steps
        )
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    journal.close()
    assert sum(1 for _ in read_points(store)) == count
    return (peak - before) / 2**20


def seconds_to_read(server: S3Server, count: int) -> float:
    return _seconds_to_read(server.new_bucket(), server.options, count)


def seconds_to_read_from_disk(_: S3Server, count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return _seconds_to_read(folder, {}, count)


def _seconds_to_read(url: str, options: dict[str, object], count: int) -> float:
    """`read_metrics`, on a new connection. Each point is a report of its own, the slowest case."""
    start(storage := Store(url, options), "run")
    for term, first in enumerate(range(0, count, 50_000)):  # as many as a journal holds back
        journal, steps = Journal(storage.at("run"), term), range(first, min(first + 50_000, count))
        journal.add_points(Point(1, 0, time.time(), s, {"loss": 1 / (s + 1)}) for s in steps)
        journal.close()
    began = time.perf_counter()
    assert len(read_metrics(url, "run", storage_options=options)["loss"]) == count
    return time.perf_counter() - began


def seconds_to_list_trials(server: S3Server, count: int) -> float:
    """`relight ls` of one finished sweep, as a command of its own."""
    storage = Store(url := server.new_bucket(), server.options)
    sweep, numbers = start(storage, "sweep"), range(1, count + 1)

    def finish(number: int) -> None:
        log = start(storage, f"sweep-{number}", sweep="sweep")
        save(log, 10)
        log.append(Ended(status=Status.FINISHED))

    each(finish, numbers, workers=8)
    for n in numbers:
        trial = Trial(number=n, run_id=f"sweep-{n}", params={"lr": n}, status=Status.FINISHED)
        sweep.append(Tried(trial=trial))
    sweep.append(Ended(status=Status.FINISHED))
    command, began = [sys.executable, "-m", "relight", "ls", "--storage", url], time.perf_counter()
    listed = subprocess.check_output(command, env=os.environ | server.env, text=True)
    assert listed.count("\n  sweep-") == count
    return time.perf_counter() - began


MEASURES = {
    "read": (seconds_to_read, 10_000_000, "metric points", "seconds to read them"),
    "read_disk": (seconds_to_read_from_disk, 10_000_000, "metric points", "seconds, from a disk"),
    "trials": (seconds_to_list_trials, 1_000, "trials", "seconds for `relight ls`"),
    "open": (requests_to_open, 10_000, "log records", "requests to open the run"),
    "list": (seconds_to_list, 1_000, "runs", "seconds to list them"),
    "points": (memory_for_points_mb, 1_000_000, "metric points", "MB more in the owner"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--scales", type=float, nargs="*", default=[0.1, 1])
    args = parser.parse_args()
    spawn, rows = multiprocessing.get_context("spawn"), []
    with minio_server() as server, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for name in args.only:
            measure, full_size, of, unit = MEASURES[name]
            for size in (round(full_size * scale) for scale in args.scales):
                value = fresh.submit(measure, server, size).result()
                rows.append({"measure": name, "size": size, "of": of, "value": value, "unit": unit})
                print(f"{size:>10,} {of:<14}{value:8.3g} {unit}", flush=True)
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
