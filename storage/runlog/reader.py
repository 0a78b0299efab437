"""Rebuilds a run from its cached summary and the log records that follow it.

Reading needs no lease, so any process may do it while the run goes on. `history.apply` defines how
each record changes the run.
"""

import logging
from functools import partial

from relight import gate
from relight.errors import RunNotFound
from relight.job import withholding
from relight.run import history
from relight.run.model import Run
from relight.run.records import Claimed, Deleted, Entry
from relight.storage import paths
from relight.storage.runlog import checksummed
from relight.storage.runlog.checksummed import NewerFormat, Unreadable, Versioned
from relight.storage.store import Store
from relight.storage.threads import in_order
from relight.wording import listed

logger = logging.getLogger(__name__)


class Summary(Versioned):
    """A cached copy of the run as of some record. It can always be rebuilt from the log."""

    run: Run
    final: bool = False
    """Whether the run has ended and no record follows. A new owner clears this before it claims."""


def run_folder(storage: Store, run_id: str) -> Store:
    paths.check_run_id(run_id)
    return storage.at(run_id)


def blank(store: Store) -> Run:
    """Return the run as it is before its first record."""
    return Run(run_id=store.name, url=store.url)


def existing(storage: Store, run_id: str) -> Run:
    """Read the run, and raise `RunNotFound` if it is absent or deleted."""
    run = load(run_folder(storage, run_id))
    if run is None or run.deleted:
        raise not_found(storage, run_id)
    return run


def existing_or_best(storage: Store, run_id: str) -> Run:
    """Read the run. For a sweep that has a best trial, read that trial instead."""
    run = existing(storage, run_id)
    return existing(storage, run.best) if run.best else run


def not_found(storage: Store, run_id: str) -> RunNotFound:
    known = [name for name in storage.names() if paths.is_name(name) and name != run_id]
    return RunNotFound(
        f"There is no run {run_id!r} in {storage.url}, which has: {listed(run_id, known)}. "
        "`relight ls` lists the runs; if they are kept elsewhere, give --storage."
    )


def load(store: Store) -> Run | None:
    """Read the run in this folder. Return None if its log is empty."""
    try:
        return _catch_up(store, _read_summary(store))
    except Unreadable:  # a concurrent delete can look like damage, so read once more
        return _catch_up(store, _read_summary(store))


def glance(store: Store) -> Run | None:
    """Read the run like `load`, but trust a final summary, so an ended run takes one request."""
    summary = _read_summary(store)
    return (
        _relocated(store, summary.run) if summary and summary.final else _catch_up(store, summary)
    )


def replay(store: Store) -> Run | None:
    """Rebuild the run from its records alone, without the summary."""
    return _catch_up(store, None)


def read_entry(store: Store, index: int) -> Entry | None:
    data = store.read(path := paths.record(index))
    return None if data is None else checksummed.decode(Entry, data, f"{store.url}/{path}")


def needed_entry(store: Store, index: int) -> Entry:
    if (entry := read_entry(store, index)) is None:
        raise _gap(store, index)
    return entry


def secrets_in_clear(store: Store) -> dict[str, str]:
    """Return the secrets that an earlier release logged in plain text, by variable name."""
    found: dict[str, str] = {}
    indexes = sorted(paths.numbers(store.names(paths.LOG)))
    for entry in in_order(partial(read_entry, store), indexes, store.workers):
        if entry and isinstance(entry.record, Claimed):
            found |= withholding.variables(entry.record.job or {})
    return found


def write_summary(store: Store, run: Run, *, final: bool = False, durable: bool = False) -> None:
    """Store the run's summary, in the oldest format version that can represent it."""
    needs_2 = run.submission or run.job.keys() & {"evaluate", "sweep"}
    commits = *run.checkpoints, *(aside.commit for aside in run.set_aside)
    needs_3 = withholding.lacking(run.job) or any(commit.borrows for commit in commits)
    format = 3 if needs_3 else 2 if needs_2 else 1
    summary = Summary(format=format, run=run.located("."), final=final)
    store.write(paths.SUMMARY, checksummed.encode(summary), durable=durable)


def _read_summary(store: Store) -> Summary | None:
    data = store.read(paths.SUMMARY)
    try:
        return checksummed.decode(Summary, data, paths.SUMMARY) if data else None
    except (Unreadable, NewerFormat) as error:
        logger.debug("Run %s is read from its log alone: %s", store.name, error)
        return None


def _catch_up(store: Store, summary: Summary | None) -> Run | None:
    """Apply the records that follow the summary, or all of them if there is no summary."""
    known = summary.run.log_length if summary else 0
    # The listing includes the summary's own last record, to detect a log that has lost its end.
    after = paths.numbered(known - 2) if known > 1 else ""
    length = max(paths.numbers(store.names(paths.LOG, after=after)), default=-1) + 1
    if length < known:
        raise _gap(store, known - 1)
    if length == 0:
        return None
    run = summary.run if summary else blank(store)
    if length > known:
        last = needed_entry(store, length - 1)
        if isinstance(last.record, Deleted):  # the records before a tombstone may be gone
            return blank(store).model_copy(update={"log_length": length, "deleted": True})
        between = range(known, length - 1)
        for entry in in_order(partial(needed_entry, store), between, store.workers):
            run = history.apply(run, entry)
        run = history.apply(run, last)
    return _relocated(store, run)


def _relocated(store: Store, run: Run) -> Run:
    """Hide the run's secrets, and give it the id and URLs of its folder, which may have moved."""
    return _without_secrets(run).model_copy(update={"run_id": store.name}).located(store.url)


def _without_secrets(run: Run) -> Run:
    """Remove the secrets that an earlier release recorded in plain text."""
    withholder = withholding.Withholder(run.job)
    if (job := withholder.job(run.job)) == run.job:
        return run
    trials = [t.model_copy(update={"params": withholder.params(t.params)}) for t in run.trials]
    text = run.model_copy(update={"job": job, "trials": tuple(trials)}).model_dump_json()
    with gate.hiding(withholder.found.values()):
        return Run.model_validate_json(text)  # parsing hides the secrets in errors and metrics


def _gap(store: Store, index: int) -> Unreadable:
    return Unreadable(
        f"The run's log is damaged: {store.url}/{paths.record(index)} is missing. "
        "Put it back from a backup, or delete the run."
    )
