"""A callback that logs each relight run to one Weights & Biases run, across attempts.

It runs in the controller. While W&B is failing, it keeps the metrics and tries again later.
"""

import logging
import time
from collections import deque
from typing import Any

import wandb
import xxhash

from relight.integrations.curves import scalars
from relight.run.events import Event
from relight.run.model import Run, Status

STEP = "relight/step"
"""The x-axis of the charts. W&B's own step only grows, so it would refuse a late score."""
RETRY_S = 60
MAX_PENDING = 100_000
SETTINGS: dict[str, Any] = {
    # W&B would record the controller's output, machine and folder, which are not the trainers'.
    "console": "off",
    "x_disable_stats": True,
    "disable_git": True,
    "save_code": False,
    "silent": True,
    "init_timeout": 30,
}


class WandB:
    """Logs a run to W&B. The options go to `wandb.init`, and default to W&B's own variables."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._runs: dict[str, _TrackedRun] = {}

    def __call__(self, event: Event) -> None:
        if event.run_id not in self._runs:
            self._runs[event.run_id] = _TrackedRun(self._options)
        self._runs[event.run_id].add(event)
        if event.kind == "run_ended":
            del self._runs[event.run_id]


class _TrackedRun:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._run: wandb.Run | None = None
        self._pending = deque[dict[str, float]](maxlen=MAX_PENDING)
        self._highest_steps: dict[str, int] = {}
        self._retry_at = 0.0

    def add(self, event: Event) -> None:
        # W&B cannot delete a point, so a step that is repeated keeps its first value.
        step, highest = event.step or 0, self._highest_steps
        if new := {k: v for k, v in scalars(event).items() if step > highest.get(k, -1)}:
            highest |= dict.fromkeys(new, step)
            self._pending.append(new | {STEP: step})
        if event.kind == "run_ended" or time.monotonic() >= self._retry_at:
            try:
                self._send(event)
            except Exception as problem:  # a lost chart is not worth ending the attempt
                logging.getLogger("relight").warning("relight: W&B failed: %s", problem)
                self._retry_at = time.monotonic() + RETRY_S

    def _send(self, event: Event) -> None:
        run = self._run = self._run or self._open(event.run)
        while self._pending:
            run.log(self._pending.popleft())
        if event.kind == "run_ended":
            run.summary["relight/status"] = str(event.run.status)
            run.finish(exit_code=int(event.run.status not in (Status.FINISHED, Status.ABORTED)))

    def _open(self, run: Run) -> wandb.Run:
        """Create or resume the W&B run, under an id that every controller of this run computes.

        The id includes the time of creation, so that another run of the same name gets its own.
        """
        id = xxhash.xxh3_64_hexdigest(f"{run.name} {run.run_id} {run.created_at}".encode())
        preset: dict[str, Any] = {"name": run.run_id, "group": run.sweep, "settings": SETTINGS}
        if not wandb.setup().settings.project:
            preset["project"] = run.name
        opened = wandb.init(id=id, resume="allow", reinit="create_new", **(preset | self._options))
        opened.config.update(run.job.get("config", {}), allow_val_change=True)
        opened.define_metric("*", step_metric=STEP)
        return opened


callback = WandB()
