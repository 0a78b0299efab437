"""Tells the run's story in Prefect: logs, events, a progress bar and one artifact.

Logs and events are queued by Prefect's client. All else happens on threads of our own, since with
the server down one call blocks for a minute.
"""

import contextvars
import logging
import threading
import time
from collections.abc import Callable, Sequence
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.events import emit_event
from prefect.runtime import flow_run

from relight.schema.events import Event, Line
from relight.schema.run import Run, Status
from relight.tasks import artifacts, flow_states, prefect_backlog
from relight.tasks.owner import Owner
from relight.tasks.watcher import Watcher

LINES_PER_S = 20
LINES_BURST = 500
UPDATE_S = 3
CANCEL_POLL_S = 2
LAST_UPDATE_S = 3


class Story(Watcher):
    def __init__(self) -> None:
        self._logger = get_run_logger()
        self._flow_run_id = UUID(flow_run.id)
        self._closed = threading.Event()
        self._allowance, self._counted_at, self._skipped = float(LINES_BURST), time.monotonic(), 0
        self._total_steps: int | None = None
        self._ended: Run | None = None
        self._shown: dict[str, tuple[UUID, object]] = {}
        self._updater: threading.Thread | None = None

    def follow(self, owner: Owner) -> None:
        self._owner = owner
        # A flow that a script or the CLI started gets no signal when it is cancelled in the UI.
        self._repeat(self._look_for_cancel, CANCEL_POLL_S)

    def close(self) -> None:
        self._closed.set()
        if self._updater:
            self._updater.join(LAST_UPDATE_S)
        prefect_backlog.bound_exit()

    def event(self, event: Event) -> None:
        run = event.run
        match event.kind:
            case "run_started":
                self._logger.info("Run %s, kept in %s", run.run_id, run.url)
                self._updater = self._repeat(self._update, UPDATE_S)
            case "attempt_started":
                workers = run.attempts[-1].workers
                self._logger.info(
                    "Attempt %d starts from step %d, workers: %d",
                    event.attempt,
                    event.step,
                    workers,
                )
            case "attempt_ended":
                self._attempt_ended(event)
            case "warning":
                self._logger.warning("%s", event.message)
            case "model_promoted":
                self._logger.info("%s", event.message)
                _emit("model.promoted", event, version=run.promotion and run.promotion.version)
            case "run_ended":
                self._ended = run
                _emit("run.ended", event)

    def lines(self, lines: Sequence[Line]) -> None:
        at = time.monotonic()
        self._allowance = min(self._allowance + (at - self._counted_at) * LINES_PER_S, LINES_BURST)
        self._counted_at, shown = at, lines[: int(self._allowance)]
        self._allowance -= len(shown)
        if shown:
            self._logger.info("%s", "\n".join(f"[rank {ln.rank}] {ln.text[:2000]}" for ln in shown))
        if len(shown) < len(lines) and not self._skipped:
            self._logger.info("Output is too fast to show in full here: see `relight logs`.")
        self._skipped += len(lines) - len(shown)

    def waiting(self, what: str | None) -> None:
        if what:
            self._logger.info("Waiting for %s", what)

    def expecting(self, total_steps: int) -> None:
        self._total_steps = total_steps

    def say(self, text: str) -> None:
        self._logger.info("%s", text)

    def _attempt_ended(self, event: Event) -> None:
        outcome, error = event.run.attempts[-1].outcome, event.error
        why = event.message or (error and f"{error}\n{error.traceback or ''}".strip())
        level = logging.ERROR if outcome == "failed" else logging.INFO
        self._logger.log(
            level, "Attempt %d %s%s", event.attempt, outcome, f": {why}" if why else ""
        )
        if outcome in ("failed", "preempted"):
            _emit(f"attempt.{outcome}", event)

    def _look_for_cancel(self, client: SyncPrefectClient) -> None:
        if not self._closed.is_set():
            state = client.read_flow_run(self._flow_run_id).state
            if state and (state.is_cancelling() or state.is_cancelled()):
                self._owner.cancel.request("Prefect")

    def _update(self, client: SyncPrefectClient) -> None:
        run = self._ended or self._owner.run
        self._show(client, "markdown", artifacts.summary(run), run, "")
        if self._total_steps:
            done = 1 if run.status == Status.FINISHED else min(run.step / self._total_steps, 1)
            self._show(client, "progress", round(100.0 * done, 1), run, "-progress")
        if (earlier := self._owner.predecessor) and earlier.flow_run_id:
            if earlier.flow_run_id != str(self._flow_run_id):
                flow_states.mark_replaced(client, earlier.flow_run_id)
            self._owner.predecessor = None

    def _show(
        self, client: SyncPrefectClient, kind: str, data: object, run: Run, suffix: str
    ) -> None:
        if kind not in self._shown:
            key = artifacts.key(run) + suffix
            artifact = ArtifactCreate(key=key, type=kind, data=data, flow_run_id=self._flow_run_id)
            self._shown[kind] = client.create_artifact(artifact).id, data
        elif self._shown[kind][1] != data:
            client.update_artifact(self._shown[kind][0], ArtifactUpdate(data=data))
            self._shown[kind] = self._shown[kind][0], data

    def _repeat(
        self, work: Callable[[SyncPrefectClient], None], every_s: float
    ) -> threading.Thread:
        """Until closed, and once more then."""

        def repeat() -> None:
            with get_client(sync_client=True) as client:
                last = False
                while not last:
                    last = self._closed.wait(every_s)
                    try:
                        work(client)
                    except Exception:
                        logging.getLogger(__name__).debug("Prefect did not answer", exc_info=True)

        thread = threading.Thread(target=contextvars.copy_context().run, args=[repeat], daemon=True)
        thread.start()
        return thread


def _emit(name: str, event: Event, **payload: object) -> None:
    run = event.run
    emit_event(
        f"relight.{name}",
        resource={
            "prefect.resource.id": f"relight.run.{run.run_id}",
            "prefect.resource.name": run.run_id,
            "relight.name": run.name,
            "relight.status": run.status.value,
        },
        payload={
            "run_id": run.run_id,
            "attempt": event.attempt,
            "step": run.step,
            "error": event.error and str(event.error),
            "message": event.message,
            **payload,
        },
    )
