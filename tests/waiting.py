import time

import psutil


def until(condition, what="the condition", timeout_s=120):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_family(pid):
    """SIGKILL for a process that we started, and for all below it, as if its machine had gone."""
    try:
        family = [root := psutil.Process(pid), *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in family:
            try:
                action(process)
            except psutil.NoSuchProcess:
                continue
