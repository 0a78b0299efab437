"""A worker takes back the priority of the raylet that started it, where it may."""

import os
import subprocess
import sys

from relight.runtime.cluster import priority
from relight.runtime.cluster.doctor import node_checks


def test_every_thread_gets_the_parents_priority_or_the_difference_is_told():
    code = """
import os, threading
from relight.runtime.cluster import priority
os.nice(3)
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(priority.restore(), *{os.getpriority(0, int(t)) for t in os.listdir("/proc/self/task")})
"""
    left, nice = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    probe = subprocess.run([sys.executable, "-Sc", "import os; os.nice(1); os.nice(-1)"])
    assert nice == (os.nice(0) if probe.returncode == 0 else min(os.nice(0) + 3, 19))
    assert left == nice - os.nice(0)


def test_doctor_names_a_priority_that_cannot_be_had(monkeypatch):
    monkeypatch.setattr(priority, "restore", lambda: 15)
    assert "15 nicer than Ray" in (detail := node_checks._check_priority())
    assert "RAY_worker_niceness=0" in detail
