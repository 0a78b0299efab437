"""The tasks after the last attempt: release the workers, tidy the storage, and record the end.

The flow runs them however the run ends, so they report most of their own failures as warnings.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal

from relight import bounds
from relight.errors import Error, RelightError, Replaced, StorageError
from relight.job.sections import Checkpoints
from relight.run import history
from relight.run.events import Event
from relight.run.model import Run, Status, now
from relight.run.records import Ended, Entry
from relight.runtime.cluster.ray_cluster import RayCluster
from relight.runtime.controller.cancel import Cancelled
from relight.runtime.controller.loop import Controller
from relight.runtime.controller.reporter import Reporter
from relight.storage import checkpoints, outputs
from relight.storage.runlog.log import Log
from relight.tasks.prefect_ui.states import task_run


def ending_for(error: Exception) -> Ended:
    """Return how a run ends after this exception. It is CRASHED only by our bug or a takeover."""
    match error:
        case Cancelled():
            return Ended(status=Status.ABORTED)
        case Replaced():
            return Ended(status=Status.CRASHED, error=Error("Replaced", str(error), "owner"))
        case RelightError():
            kind: Literal["storage", "final"] = (
                "storage" if isinstance(error, StorageError) else "final"
            )
            return Ended(status=Status.ERRORED, error=Error(type(error).__name__, str(error), kind))
    return Ended(status=Status.CRASHED, error=Error.of(error, "bug"))


@contextmanager
def storing_pending(
    controller: Controller, cluster: RayCluster, reporter: Reporter
) -> Iterator[None]:
    """After the attempts, finish storing any save that was left pending for a next attempt.

    This is skipped after a storage failure, a takeover by another controller, or a bug of ours.
    """
    can_store = True
    try:
        yield
    except Exception as error:
        cause = ending_for(error).error
        can_store = not (cause and cause.kind in ("storage", "owner", "bug"))
        raise
    finally:
        try:
            if can_store:
                controller.store_pending()
        except Exception as error:
            reporter.warn(f"The last save could not be stored: {error}")
        # Workers that may still be training must not be handed to the pool's next run.
        if cluster.driver and cluster.group.is_training:
            cluster.make_room()


@task_run("clean up: workers")
def release_workers(held: ExitStack, reporter: Reporter) -> None:
    try:
        held.close()
    except Exception as error:  # Ray frees the rest when this process exits.
        reporter.warn(f"Ray did not release everything: {error}")
    reporter.wait_for(None)


@task_run("clean up: storage")
def tidy_storage(log: Log, settings: Checkpoints, ending: Ended, reporter: Reporter) -> None:
    if ending.error and ending.error.kind in ("storage", "owner"):
        # Storage has failed or the run was taken over, so do not wait the full timeout again.
        log.store = log.store.within(bounds.LAST_CLEAN_UP_S)
    with suppress(Replaced):
        try:
            checkpoints.trim(log, settings)
            checkpoints.delete_unneeded(log)
            # Unless the run finished with all outputs stored, a node may still be uploading.
            if ending.status == Status.FINISHED and not log.run.unstored:
                outputs.delete_unneeded(log.store)
        except StorageError as error:
            reporter.warn(f"Leftover files stay until the next resume or delete: {error}")


@task_run("finish run")
def finish_run(log: Log, ending: Ended, reporter: Reporter) -> Run:
    """Record the run's end and return the ended run, even if storage cannot take the record."""
    # Callbacks hear of the end before it is stored, as their error can still change it.
    reporter.callbacks.drain()
    ending = _unless_a_callback_failed(reporter, ending)
    reporter.callbacks.add(Event("run_ended", _with_ending(log.run, ending), error=ending.error))
    reporter.callbacks.drain()
    ending = _unless_a_callback_failed(reporter, ending)
    reporter.journal.close()
    try:
        run = log.append(ending)
    except Replaced as error:
        run = _with_ending(log.run, ending_for(error))
    except StorageError as error:
        reporter.say(f"The run's end could not be stored, so it will read as CRASHED: {error}")
        run = _with_ending(log.run, ending if ending.error else ending_for(error))
    reporter.watcher.event(Event("run_ended", run, error=run.error))
    return run


def _unless_a_callback_failed(reporter: Reporter, ending: Ended) -> Ended:
    if ending.status != Status.FINISHED:
        reporter.warn_of_callback_error()
    elif error := reporter.callbacks.take_error():
        return Ended(status=Status.ERRORED, error=error)
    return ending


def _with_ending(run: Run, ending: Ended) -> Run:
    """Return the run as it would be with this ending, without storing anything."""
    return history.apply(run, Entry(term=run.term, nonce="", at=now(), record=ending))
