"""A callback that logs each relight run to one MLflow run, across attempts and controllers.

It runs in the controller. While MLflow is failing, it keeps the metrics and tries again later.
"""

import logging
import os
import re
import time
from functools import cached_property

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.entities import Run as MlflowRun

from relight.integrations.curves import scalars
from relight.run.events import Event
from relight.run.model import Run, Status

TAG = "relight.run_id"
CREATED_TAG = "relight.created_at"
FLUSH_S = 2
RETRY_S = 60
MAX_PENDING = 100_000
# By default MLflow retries for longer than a callback may take, which would end the run.
REQUEST_LIMITS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}
STATUSES = {Status.RUNNING: "RUNNING", Status.FINISHED: "FINISHED", Status.ABORTED: "KILLED"}


class MLflow:
    """Logs a run to MLflow. Defaults come from MLflow's variables, then from the job's name."""

    def __init__(self, tracking_uri: str | None = None, experiment: str | None = None) -> None:
        self._tracking_uri = tracking_uri
        self._experiment = experiment
        self._runs: dict[str, _TrackedRun] = {}

    def __call__(self, event: Event) -> None:
        if event.run_id not in self._runs:
            for name, value in REQUEST_LIMITS.items():
                os.environ.setdefault(name, value)
            experiment = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
            self._runs[event.run_id] = _TrackedRun(self._tracking_uri, experiment or event.run.name)
        self._runs[event.run_id].add(event)
        if event.kind == "run_ended":
            del self._runs[event.run_id]


class _TrackedRun:
    """Collects the metrics of one relight run, and sends them to its MLflow run in batches."""

    def __init__(self, tracking_uri: str | None, experiment: str) -> None:
        self._tracking_uri = tracking_uri
        self._experiment = experiment
        self._id: str | None = None
        self._pending: list[Metric] = []
        self._highest_steps: dict[str, int] = {}
        self._rewound_to: int | None = None
        self._flush_at = self._retry_at = 0.0

    @cached_property
    def _client(self) -> MlflowClient:
        """Create the client on first use, where a failure to connect is caught and retried."""
        return MlflowClient(self._tracking_uri)

    def add(self, event: Event) -> None:
        if event.kind == "attempt_started" and _is_rewound(event.run):
            self._rewound_to = event.step or 0
        at_ms = int(event.at.timestamp() * 1000)
        for name, value in scalars(event).items():
            self._pending.append(Metric(_valid_name(name), value, at_ms, event.step or 0))
        now = time.monotonic()
        is_due = event.kind != "report" or now >= self._flush_at
        if event.kind == "run_ended" or (is_due and now >= self._retry_at):
            try:
                self._send(event)
            except Exception as problem:  # each kind of tracking store raises its own
                # An exception here would end the attempt, and a chart is not worth that.
                logging.getLogger("relight").warning("relight: MLflow failed: %s", problem)
                del self._pending[:-MAX_PENDING]
                self._retry_at = time.monotonic() + RETRY_S
            self._flush_at = time.monotonic() + FLUSH_S

    def _send(self, event: Event) -> None:
        run_id = self._id = self._id or self._open(event.run)
        # MLflow cannot delete a point, so a step that is repeated keeps its first value.
        highest: dict[str, int] = {}
        new = []
        for metric in self._pending:
            if metric.key not in highest:
                highest[metric.key] = self._highest_step(run_id, metric.key)
            if metric.step > highest[metric.key]:
                highest[metric.key] = metric.step
                new.append(metric)
        self._client.log_batch(run_id, metrics=new, synchronous=True)
        self._highest_steps |= highest
        self._pending.clear()
        if event.kind == "run_ended":
            self._client.set_terminated(run_id, STATUSES.get(event.run.status, "FAILED"))

    def _highest_step(self, run_id: str, key: str) -> int:
        if key in self._highest_steps:
            return self._highest_steps[key]
        if self._rewound_to is not None:
            return self._rewound_to  # later points belong to the steps that the rewind discarded
        history = self._client.get_metric_history(run_id, key)
        return int(max(((m.timestamp, m.step) for m in history), default=(0, -1))[1])

    def _open(self, run: Run) -> str:
        """Return the id of the MLflow run. Create it, unless an earlier controller already has."""
        client = self._client
        experiment = client.get_experiment_by_name(self._experiment)
        experiment_id = (
            experiment.experiment_id if experiment else client.create_experiment(self._experiment)
        )
        pattern = re.sub(r"\W", "_", run.run_id)  # a filter has no way to escape a quote
        candidates = client.search_runs([experiment_id], f"tags.`{TAG}` LIKE '{pattern}'")
        if found := [other for other in candidates if _belongs_to(other, run)]:
            client.update_run(found[0].info.run_id, "RUNNING")
            return str(found[0].info.run_id)
        tags = {TAG: run.run_id, CREATED_TAG: str(run.created_at)}
        created = client.create_run(experiment_id, tags=tags, run_name=run.run_id)
        config = run.job.get("config", {})
        params = [Param(_valid_name(key), str(value)) for key, value in config.items()]
        client.log_batch(created.info.run_id, params=params, synchronous=True)
        return str(created.info.run_id)


def _is_rewound(run: Run) -> bool:
    return any(aside.reason == "rewound" for aside in run.set_aside)


def _belongs_to(tracked: MlflowRun, run: Run) -> bool:
    """Return whether the MLflow run `tracked` belongs to `run`.

    The id is not enough, since a deleted run or a run in another storage may have the same one.
    """
    tags = tracked.data.tags
    if tags[TAG] != run.run_id:
        return False
    if CREATED_TAG in tags:
        return bool(tags[CREATED_TAG] == str(run.created_at))
    return bool(run.created_at and tracked.info.start_time >= run.created_at.timestamp() * 1000)


def _valid_name(name: str) -> str:
    """Return the name in a form that MLflow accepts. One bad name makes it refuse a whole batch."""
    parts = (re.sub(r"[^\w.\- ]", "_", part).strip(".") for part in name.split("/"))
    return "/".join(part for part in parts if part)[:250] or "_"


callback = MLflow()
