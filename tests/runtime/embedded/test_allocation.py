"""How a Slurm job's end is read, with a stand-in for squeue."""

import os
import queue
import signal
from contextlib import closing

import pytest

from relight import Job
from relight.runtime.embedded import allocation
from relight.runtime.embedded.allocation import PREEMPTION, TIME_LIMIT
from tests.waiting import until


@pytest.fixture
def squeue(tmp_path, monkeypatch):
    """Sets what squeue says of job 7. Another job of its array comes first."""
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "squeue").write_text(f"#!/bin/sh\ncat {tmp_path}/rows && touch {tmp_path}/asked\n")
    (tmp_path / "squeue").chmod(0o755)
    return lambda row: (tmp_path / "rows").write_text(f"8|0:01|1:00|3|N/A|\n7|{row}|\n")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("0:59", 59),
        ("1:02:03", 3723),
        ("2-00:00:01", 172_801),
        ("INVALID", 0),
        ("UNLIMITED", 1e999),
    ],
)
def test_slurms_durations_are_read(text, seconds):
    assert allocation.seconds(text) == seconds


@pytest.mark.parametrize(
    ("row", "heard"),
    [
        ("2:00:00|4:00:00|0|N/A", "scancel"),
        ("UNLIMITED|UNLIMITED|0|N/A", "scancel"),
        ("2:00:00|4:00:00|1|N/A", PREEMPTION),
        ("2:00:00|4:00:00|0|2030-01-01T00:00:00", PREEMPTION),
        ("INVALID|4:00:00|0|N/A", TIME_LIMIT),
    ],
)
def test_a_sigterm_is_a_cancel_unless_slurm_has_another_reason(row, heard, squeue, tmp_path):
    squeue("3:00:00|4:00:00|0|N/A")
    news = queue.Queue()
    with closing(allocation.Watch(lambda: news.put(watch.ending.reason), news.put)) as watch:
        until((tmp_path / "asked").exists)
        squeue(row)
        signal.raise_signal(signal.SIGTERM)
        assert news.get(timeout=20) == heard


def test_the_time_limit_is_announced_five_minutes_ahead(squeue):
    squeue("4:59|4:00:00|0|N/A")
    with closing(allocation.Watch(lambda: None, pytest.fail)) as watch:
        assert until(lambda: watch.ending) == (TIME_LIMIT, 299)


def test_each_job_of_a_script_has_a_run_of_its_own(squeue):
    jobs = [Job(entrypoint="train.py:train", config={"lr": lr}) for lr in (1, 2, 1)]
    first, second, requeued = map(allocation.run_id, jobs)
    assert first == requeued != second and first.startswith("train-slurm-7-")
