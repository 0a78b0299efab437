"""A job under a real Slurm, submitted with the script that is shipped."""

import math
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import relight
from relight import bounds
from relight.runtime.embedded import allocation
from tests.slurm import IS_INSTALLED, Slurm
from tests.waiting import until

RELIGHT = Path(sys.executable).with_name("relight")
SCRIPT = Path(__file__).parents[2] / "deploy/slurm/train.sbatch"
TRAIN = """
import os, time
import torch
import relight

def train(config):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in relight.State(model=model, optimizer=optimizer).steps(10**6):
        model(torch.randn(2, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.1)
        with open(f"{config['notes']}/steps-{relight.context().rank}", "a") as notes:
            node, mode = os.environ["SLURMD_NODENAME"], os.environ["RAY_AUTH_MODE"]
            print(relight.context().attempt, step, node, mode, file=notes)
"""


def test_outside_an_allocation_it_is_refused_before_a_run_is_made(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    command = [RELIGHT, "run", "train.py:train", "--cluster", "slurm"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 2 and "SLURM_JOB_ID is not set" in done.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.skipif(not IS_INSTALLED, reason="needs root, and Debian's slurm-wlm and munge")
@pytest.mark.starts_ray
def test_a_time_limit_a_preemption_and_scancel_each_save_and_no_step_is_repeated(
    tmp_path, prefect_server
):
    (code := tmp_path / "code").mkdir()
    (code / "train.py").write_text(TRAIN)
    output, storage = tmp_path / "output", tmp_path / "runs"

    def notes(rank):
        file = tmp_path / f"steps-{rank}"
        return [line.split() for line in file.read_text().splitlines()] if file.exists() else []

    def until_it_trains_in(attempt):
        def trains():
            has_ended = slurm.state(job) in ("FAILED", "TIMEOUT", "COMPLETED")
            assert not has_ended, output.read_text() + (slurm.folder / "log").read_text()
            return [note for note in notes(1) if note[:1] == [str(attempt)]][3:]

        until(trains, f"attempt {attempt}", 150)

    def set_time_limit(minutes):
        slurm.ask("scontrol", "update", f"job={job}", f"TimeLimit={minutes}")

    with Slurm() as slurm:
        slurm.start()
        slurm.env["PATH"] = f"{RELIGHT.parent}:{os.environ['PATH']}"
        slurm.env["PREFECT_API_URL"] = prefect_server.url
        job = slurm.ask(
            *("sbatch", "--parsable", "--nodes=2", "--time=10", f"--output={output}", SCRIPT),
            *("train.py:train", "--workers=2", f"--storage={storage}"),
            f"--set=config.notes={tmp_path}",
            cwd=code,
        )
        until_it_trains_in(1)
        used_s = allocation.seconds(slurm.ask("squeue", "-h", f"-j{job}", "-o%M"))
        set_time_limit(math.ceil((used_s + bounds.SLURM_POLL_S + 5) / 60))
        until(lambda: slurm.state(job) == "PENDING", "the requeue", 120)
        set_time_limit(10)
        until_it_trains_in(2)
        slurm.ask("sbatch", "--nodes=2", "--partition=urgent", "--output=/dev/null", "--wrap=true")
        until_it_trains_in(3)
        slurm.ask("scancel", job)
        until(lambda: slurm.state(job) == "CANCELLED", "the job's end")
        of_the_job = [
            process.info["cmdline"]
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("SLURM_JOB_ID") == job
        ]

    [run] = (relight.read_run(storage, each.run_id) for each in relight.list_runs(storage))
    assert run.status == "ABORTED" and not of_the_job
    assert [attempt.outcome for attempt in run.attempts] == ["preempted", "preempted", "cancelled"]
    assert "Slurm's time limit" in run.attempts[0].note and "scancel" in run.attempts[2].note
    for rank in (0, 1):
        assert [int(step) for _, step, *_ in notes(rank)] == list(range(1, run.saved_step + 1))
    assert {tuple(notes(rank)[0][2:]) for rank in (0, 1)} == {("one", "token"), ("two", "token")}
