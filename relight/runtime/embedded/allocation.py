"""The Slurm job that this process is in: its nodes, when it ends, and why."""

import hashlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import NamedTuple

from relight import bounds
from relight.errors import Refused
from relight.job.model import Job
from relight.storage.threads import background

TIME_LIMIT, PREEMPTION = "Slurm's time limit", "Slurm's preemption"
NOTICE_SHARE = 0.25
"""The largest fraction of the time limit that is set aside for the last save."""


class Ending(NamedTuple):
    reason: str
    within_s: float


class JobState(NamedTuple):
    left_s: float
    limit_s: float
    is_preempted: bool
    """Whether the job was preempted, or was requeued by hand, which is treated the same."""


def job_id() -> str:
    if not (found := os.environ.get("SLURM_JOB_ID")):
        raise Refused(
            "cluster: slurm needs a Slurm allocation, and SLURM_JOB_ID is not set. Submit the "
            "command with sbatch, as deploy/slurm/train.sbatch does, or choose another --cluster."
        )
    return found


def nodes() -> int:
    return int(os.environ["SLURM_JOB_NUM_NODES"])


def run_id(job: Job) -> str:
    """Return a run id that survives a requeue, and differs for each job that one script runs."""
    digest = hashlib.sha256(job.model_dump_json().encode()).hexdigest()
    return f"{job.name}-slurm-{job_id()}-{digest[:6]}"


def requeue() -> None:
    """Ask Slurm to requeue this job. If Slurm refuses, it says why on this process's stderr."""
    subprocess.run(["scontrol", "requeue", job_id()], timeout=bounds.SLURM_COMMAND_S, check=False)


def read_state() -> JobState | None:
    """Ask squeue for this job's state. Return None if Slurm does not answer."""
    # An array's last job has the same id as the whole array, so squeue may list several rows.
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job_id()}"]
    command.append("--Format=JobID:|,TimeLeft:|,TimeLimit:|,RestartCnt:|,PreemptTime:|")
    try:
        rows = subprocess.check_output(command, text=True, timeout=bounds.SLURM_COMMAND_S)
    except (OSError, subprocess.SubprocessError):
        return None
    for row in rows.splitlines():
        id, left, limit, restarts, preempted_at, _ = map(str.strip, row.split("|"))
        if id == job_id():
            is_requeued = restarts != os.environ.get("SLURM_RESTART_COUNT", "0")
            is_preempted = is_requeued or preempted_at[:1].isdecimal()
            return JobState(seconds(left), seconds(limit), is_preempted)
    return None


def seconds(text: str) -> float:
    """Parse Slurm's [[DAYS-]HOURS:]MINUTES:SECONDS. Slurm writes INVALID once time has run out."""
    if not text[:1].isdecimal():
        return 0 if text == "INVALID" else float("inf")
    parts = reversed(text.replace("-", ":").split(":"))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


class Watch:
    """Polls Slurm, and sets `ending` when the job is preempted or is near its time limit.

    Slurm sends SIGTERM for a cancel as well as an eviction, so that signal makes the watch ask
    Slurm which it is.
    """

    def __init__(self, wake: Callable[[], None], cancel: Callable[[str], None]) -> None:
        self.ending: Ending | None = None
        self._wake, self._cancel = wake, cancel
        self._is_terminated = self._is_closed = False
        self._asked = threading.Event()
        self._handler_before = None
        if threading.current_thread() is threading.main_thread():
            self._handler_before = signal.signal(signal.SIGTERM, self._on_sigterm)
        background(self._watch)

    def close(self) -> None:
        self._is_closed = True
        self._asked.set()
        if self._handler_before is not None:
            signal.signal(signal.SIGTERM, self._handler_before)

    def _on_sigterm(self, *_: object) -> None:
        self._is_terminated = True
        self._asked.set()

    def _watch(self) -> None:
        while not self._is_closed:
            self._asked.clear()
            is_terminated, self._is_terminated = self._is_terminated, False
            state, wait_s = read_state(), float(bounds.SLURM_POLL_S)
            if state and state.is_preempted:
                self._end(PREEMPTION, bounds.SLURM_KILL_WAIT_S)
            elif is_terminated and not (state and state.left_s == 0):
                self._cancel("scancel")
            elif state:
                notice_s = min(bounds.SLURM_NOTICE_S, NOTICE_SHARE * state.limit_s)
                if state.left_s <= notice_s:
                    self._end(TIME_LIMIT, state.left_s or bounds.SLURM_KILL_WAIT_S)
                else:
                    wait_s = min(wait_s, max(state.left_s - notice_s, 1))
            self._asked.wait(wait_s)

    def _end(self, reason: str, within_s: float) -> None:
        self.ending = self.ending or Ending(reason, within_s)
        self._wake()
