"""Claims a run, tells a live owner from a dead one, and sends requests to the owner.

A claim is a record in the log, so only one of several competing claims can succeed. An owner counts
as dead once its `heartbeat` has not changed the lease file for `lease_s`. The process that wants
the run measures this on its own clock, so the clocks of two machines need not agree.
"""

import getpass
import math
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from relight import bounds
from relight.errors import Refused, RelightError, Replaced, RunIsLive
from relight.run.model import OwnerInfo, Run, Status
from relight.run.records import Claimed
from relight.storage import paths
from relight.storage.runlog import reader
from relight.storage.runlog.heartbeat import beat_interval_s
from relight.storage.runlog.log import Log, who
from relight.storage.store import Store, never

_resumed: ContextVar[Run | None] = ContextVar("resumed", default=None)


@contextmanager
def resuming(run: Run) -> Iterator[None]:
    """Within this block, refuse a claim of the run's id if the run has been deleted meanwhile.

    Seconds pass between reading a run and claiming it, and the claim would otherwise start a new
    run under the freed id. This cannot be a parameter of the flow, because deployments store the
    flow's parameter schema.
    """
    token = _resumed.set(run)
    try:
        yield
    finally:
        _resumed.reset(token)


def claim(
    storage: Store,
    run_id: str,
    record: Callable[[Run | None], Claimed],
    *,
    waiting: Callable[[str], None] = lambda what: None,
    cancelled: Callable[[], bool] = never,
    sweep: str | None = None,
) -> Log:
    """Become the run's owner and return its log. Raise `RunIsLive` if it has a live owner.

    `record` builds the claim from the run as it stands just before, and may raise to refuse it. For
    a trial, `sweep` is the id of its sweep. The sweep's controller has already waited for its
    predecessor's lease to lapse, so it does not wait again for a trial that the sweep owned.
    """
    store = reader.run_folder(storage, run_id)
    run = reader.load(store) or _refuse_foreign_folder(store)
    if run and run.owner and _is_running(run) and not (sweep and run.owner.sweep == sweep):
        limit_s = _silence_limit_s(run.owner)
        waiting(f"up to {limit_s:g} s, to learn whether {who(run.owner)} is still alive")
        run, alive = _watch(store, run, cancelled)
        if run and alive:
            raise _live_owner_error(run)
    seen = _resumed.get()
    if seen and seen.run_id == run_id and not (run and run.created_at == seen.created_at):
        raise deleted_before_resume(run_id)
    if run and run.deleted:
        raise Refused(f"Run {run_id} was deleted, and its id cannot be used again. Choose another.")
    return _append_claim(store, run, record(run))


def deleted_before_resume(run_id: str) -> Refused:
    return Refused(
        f"Run {run_id} was deleted while its resume was starting, so nothing is resumed."
    )


def is_live(storage: Store, run_id: str) -> bool:
    """Return whether the run has a live owner. Detecting a dead one takes up to its `lease_s`."""
    store = reader.run_folder(storage, run_id)
    run = reader.load(store)
    return run is not None and _is_running(run) and _watch(store, run, never)[1]


def refuse_if_seen_alive(storage: Store, run_id: str) -> None:
    """Raise `RunIsLive` if a brief check finds a live owner. Passing does not prove it dead."""
    store = reader.run_folder(storage, run_id)
    if (run := reader.load(store)) and _is_running(run):
        run, alive = _watch(store, run, never, at_most_s=bounds.LEASE_GLANCE_S)
        if run and alive:
            raise _live_owner_error(run)


def claim_lapsed(storage: Store, run_id: str) -> Log | Run:
    """Claim a run whose owner is dead, in order to end it. Return the run if it is not running."""
    store, run = storage.at(run_id), reader.existing(storage, run_id)
    if _is_running(run):
        latest, alive = _watch(store, run, never)
        if latest is None or latest.deleted:
            raise reader.not_found(storage, run_id)
        if alive:
            raise _live_owner_error(latest)
        run = latest
    return _append_claim(store, run, tidying(run)) if _is_running(run) else run


def claim_unchanged(storage: Store, seen: Run) -> Log:
    """Claim a run to clean it up. Raise `RunIsLive` if its log has grown since it was `seen`."""

    def record(run: Run | None) -> Claimed:
        if run is None or run.log_length != seen.log_length:
            raise RunIsLive(f"Another process has claimed run {seen.run_id} meanwhile.")
        return tidying(run)

    return claim(storage, seen.run_id, record)


def this_process(**fields: Any) -> OwnerInfo:
    with suppress(KeyError, OSError):  # a container's user may have no name
        fields["user"] = getpass.getuser()
    host, pid = socket.gethostname(), os.getpid()
    return OwnerInfo(host=host, pid=pid, pid_namespace=_pid_namespace(), **fields)


def tidying(run: Run) -> Claimed:
    """Build the claim of a process that takes a run only to end, clean up or delete it."""
    return Claimed(owner=this_process(lease_s=run.owner.lease_s) if run.owner else this_process())


def request_cancel(storage: Store, run: Run) -> None:
    """Ask the run's present owner to stop. A later owner is not affected."""
    storage.at(run.run_id).write(paths.cancel(run.term), b"")


def request_stacks(storage: Store, run: Run, timeout_s: float = 30) -> str:
    """Ask the run's owner where each trainer is."""
    if not _is_running(run):
        raise Refused(f"Run {run.run_id} is {run.status}, so it has no stacks to show.")
    store = storage.at(run.run_id)
    earlier = store.read(paths.stacks_answer(run.term))
    store.write(paths.stacks_request(run.term), uuid.uuid4().hex.encode())
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        time.sleep(bounds.LEASE_POLL_S)
        if (answer := store.read(paths.stacks_answer(run.term))) and answer != earlier:
            return answer.partition(b"\n")[2].decode(errors="replace")
    raise RelightError(
        f"The owner of {run.run_id}, {who(run.owner)}, gave no stacks within {timeout_s:g} s."
    )


def _pid_namespace() -> str:
    """Identify this boot and PID namespace. Containers can share a host name but not their PIDs."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


def _silence_limit_s(owner: OwnerInfo | None) -> float:
    """Return how long the owner must be silent to count as dead: less if its process is gone."""
    if owner is None:
        return 0
    is_visible = owner.pid_namespace and owner.pid_namespace == _pid_namespace()
    is_gone = is_visible and not psutil.pid_exists(owner.pid)
    return min(owner.lease_s, bounds.LEASE_GLANCE_S) if is_gone else owner.lease_s


def _is_running(run: Run) -> bool:
    return run.status == Status.RUNNING and not run.deleted


def _append_claim(store: Store, run: Run | None, claimed: Claimed) -> Log:
    """Append the claim. Raise if another process has claimed or deleted the run first."""
    if run and not _is_running(run):
        reader.write_summary(store, run, final=False, durable=True)
    log = Log(store, run or reader.blank(store))
    try:
        log.append(claimed)
    except Replaced:
        winner = reader.load(store)
        if winner and not winner.deleted:
            raise _live_owner_error(winner) from None
    else:
        if log.term == 0 or store.read(paths.record(log.term - 1)) is not None:
            return log
        store.remove([paths.SUMMARY, paths.record(log.term)])
    raise Refused(f"Run {log.run.run_id} was deleted just now.")


def _watch(
    store: Store, run: Run, cancelled: Callable[[], bool], at_most_s: float = math.inf
) -> tuple[Run | None, bool]:
    """Watch a running run until its owner shows life or has been silent for its whole lease.

    Return the latest state of the run, and whether it has a live owner.
    """
    lease_s = run.owner.lease_s if run.owner else 0
    poll_s = beat_interval_s(lease_s) / 2
    first = store.read(paths.lease(run.term))
    silent_s, last_look = 0.0, time.monotonic()
    while silent_s < min(_silence_limit_s(run.owner), at_most_s):
        if cancelled():
            raise Refused(f"Cancelled while waiting for the owner of {run.run_id}.")
        time.sleep(poll_s)
        beat = store.read(paths.lease(run.term))
        if beat != first or store.read(paths.record(run.log_length)) is not None:
            latest = reader.load(store)
            return latest, latest is not None and _is_running(latest)
        # A slow read counts for at most three polls. It may have spanned a storage outage, during
        # which the owner could not renew its lease either.
        looked = time.monotonic()
        silent_s, last_look = silent_s + min(looked - last_look, 3 * poll_s), looked
    return run, False


def _refuse_foreign_folder(store: Store) -> Run | None:
    """Refuse a folder that has files but no log, since `delete` would remove those files too."""
    others = [name for name in store.names() if name != paths.LOG and not name.startswith(".")]
    if not others:
        return None
    if run := reader.load(store):  # another process claimed it a moment ago
        return run
    raise Refused(
        f"{store.url} holds {others[0]} but no run log. Choose another run id, or move it away."
    )


def _live_owner_error(run: Run) -> RunIsLive:
    return RunIsLive(
        f"Run {run.run_id} is owned by {who(run.owner)}, since "
        f"{run.claimed_at:%Y-%m-%d %H:%M:%S %Z}. Wait for it to end, or stop it with "
        f"`relight cancel {run.run_id}`."
    )
