"""Who owns a run: claiming it, telling a live owner from a dead one, and asking things of it."""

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

from relight.schema import bounds
from relight.schema.errors import Refused, RelightError, Replaced, RunIsLive
from relight.schema.records import Claimed
from relight.schema.run import OwnerInfo, Run, Status
from relight.storage import paths
from relight.storage.runlog import reader
from relight.storage.runlog.heartbeat import beat_interval_s
from relight.storage.runlog.log import Log, who
from relight.storage.store import Store, never

_resumed: ContextVar[Run | None] = ContextVar("resumed", default=None)


@contextmanager
def resuming(run: Run) -> Iterator[None]:
    """Within this block, a claim of the run's id is refused if the run has been deleted since.

    Seconds pass between reading a run and claiming it, and a claim would otherwise start a new run
    under the freed id. This cannot be a parameter of the flow, whose schema deployments store.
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
    """Become the run's owner. `record` sees the run just before the claim, and may raise.

    The owner of a `sweep` has waited for its predecessor once, and does not for each trial.
    """
    store = reader.run_folder(storage, run_id)
    run = reader.load(store) or _unless_foreign(store)
    if run and run.owner and _is_running(run) and not (sweep and run.owner.sweep == sweep):
        patience_s = _patience_s(run.owner)
        waiting(f"up to {patience_s:g} s, to learn whether {who(run.owner)} is still alive")
        run, alive = _watch(store, run, cancelled)
        if run and alive:
            raise _is_live(run)
    seen = _resumed.get()
    if seen and seen.run_id == run_id and not (run and run.created_at == seen.created_at):
        raise deleted_before_resume(run_id)
    if run and run.deleted:
        raise Refused(f"Run {run_id} was deleted, and its id cannot be used again. Choose another.")
    return _take(store, run, record(run))


def deleted_before_resume(run_id: str) -> Refused:
    return Refused(
        f"Run {run_id} was deleted while its resume was starting, so nothing is resumed."
    )


def is_live(storage: Store, run_id: str) -> bool:
    """Whether the run has a live owner. It takes the owner's `lease_s` to learn that it has not."""
    store = reader.run_folder(storage, run_id)
    run = reader.load(store)
    return run is not None and _is_running(run) and _watch(store, run, never)[1]


def refuse_if_seen_alive(storage: Store, run_id: str) -> None:
    """Raise `RunIsLive` if a brief look shows a live owner. Only `claim` can tell a dead one."""
    store = reader.run_folder(storage, run_id)
    if (run := reader.load(store)) and _is_running(run):
        run, alive = _watch(store, run, never, at_most_s=bounds.LEASE_GLANCE_S)
        if run and alive:
            raise _is_live(run)


def claim_lapsed(storage: Store, run_id: str) -> Log | Run:
    """Claim a run whose owner is dead, to end it. One that has ended is returned as it is."""
    store, run = storage.at(run_id), reader.existing(storage, run_id)
    if _is_running(run):
        latest, alive = _watch(store, run, never)
        if latest is None or latest.deleted:
            raise reader.not_found(storage, run_id)
        if alive:
            raise _is_live(latest)
        run = latest
    return _take(store, run, tidying(run)) if _is_running(run) else run


def claim_unchanged(storage: Store, seen: Run) -> Log:
    """Claim a run to tidy it, unless a record has been added since it was seen."""

    def record(run: Run | None) -> Claimed:
        if run is None or run.log_length != seen.log_length:
            raise RunIsLive("somebody else has taken it up")
        return tidying(run)

    return claim(storage, seen.run_id, record)


def this_process(**fields: Any) -> OwnerInfo:
    with suppress(KeyError, OSError):  # a container's user may have no name
        fields["user"] = getpass.getuser()
    host, pid = socket.gethostname(), os.getpid()
    return OwnerInfo(host=host, pid=pid, pid_namespace=_pid_namespace(), **fields)


def tidying(run: Run) -> Claimed:
    """The claim of a process that holds a run only to tidy it."""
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
    """Containers can share a host name, and still not see each other's processes."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


def _patience_s(owner: OwnerInfo | None) -> float:
    """How long an owner must be silent. A glance will do for one that we can see is gone."""
    if owner is None:
        return 0
    is_visible = owner.pid_namespace and owner.pid_namespace == _pid_namespace()
    is_gone = is_visible and not psutil.pid_exists(owner.pid)
    return min(owner.lease_s, bounds.LEASE_GLANCE_S) if is_gone else owner.lease_s


def _is_running(run: Run) -> bool:
    return run.status == Status.RUNNING and not run.deleted


def _take(store: Store, run: Run | None, claimed: Claimed) -> Log:
    if run and not _is_running(run):
        reader.write_summary(store, run, final=False, durable=True)
    log = Log(store, run or reader.blank(store))
    try:
        log.append(claimed)
    except Replaced:
        winner = reader.load(store)
        if winner and not winner.deleted:
            raise _is_live(winner) from None
    else:
        if log.term == 0 or store.read(paths.record(log.term - 1)) is not None:
            return log
        store.remove([paths.SUMMARY, paths.record(log.term)])
    raise Refused(f"Run {log.run.run_id} was deleted just now.")


def _watch(
    store: Store, run: Run, cancelled: Callable[[], bool], at_most_s: float = math.inf
) -> tuple[Run | None, bool]:
    """Watch a running run until it shows life, ends, or has been silent for its owner's lease."""
    lease_s = run.owner.lease_s if run.owner else 0
    poll_s = beat_interval_s(lease_s) / 2
    first = store.read(paths.lease(run.term))
    silent_s, last_look = 0.0, time.monotonic()
    while silent_s < min(_patience_s(run.owner), at_most_s):
        if cancelled():
            raise Refused(f"Cancelled while waiting for the owner of {run.run_id}.")
        time.sleep(poll_s)
        beat = store.read(paths.lease(run.term))
        if beat != first or store.read(paths.record(run.log_length)) is not None:
            latest = reader.load(store)
            return latest, latest is not None and _is_running(latest)
        # A slow look may have sat out an outage, in which the owner could not write either.
        looked = time.monotonic()
        silent_s, last_look = silent_s + min(looked - last_look, 3 * poll_s), looked
    return run, False


def _unless_foreign(store: Store) -> Run | None:
    """Refuse to start in a folder with other files, which `delete` would take for the run's."""
    others = [name for name in store.names() if name != paths.LOG and not name.startswith(".")]
    if not others:
        return None
    if run := reader.load(store):  # a rival claimed it a moment ago
        return run
    raise Refused(
        f"{store.url} holds {others[0]} but no run log. Choose another run id, or move it away."
    )


def _is_live(run: Run) -> RunIsLive:
    return RunIsLive(
        f"Run {run.run_id} is owned by {who(run.owner)}, since "
        f"{run.claimed_at:%Y-%m-%d %H:%M:%S %Z}. Wait for it to end, or stop it with "
        f"`relight cancel {run.run_id}`."
    )
