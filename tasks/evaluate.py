"""The task that scores a run's checkpoints while it trains, on a thread beside the controller's.

`controller/evaluation.py` decides what is scored, and `cluster/evaluator.py` carries that out.
"""

import contextvars
from concurrent.futures import wait
from functools import partial

from relight import bounds
from relight.errors import Error
from relight.runtime.cluster.evaluator import Evaluator
from relight.runtime.controller.cancel import Cancel
from relight.storage.threads import spawn
from relight.tasks.prefect_ui.states import mark, task_run


@task_run("evaluate")
def evaluate(evaluator: Evaluator) -> Error | None:
    if error := evaluator.run():
        mark("Failed", str(error), failed=True)
    return error


class EvaluationTask:
    """Starts the task on a thread of its own, and lets the flow wait for it or stop it."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._task = spawn(partial(contextvars.copy_context().run, evaluate, evaluator))

    def finish(self, cancel: Cancel, *, keeps_workers: bool) -> Error | None:
        """Wait until the last checkpoint is scored. Return the error if scoring was given up."""
        self._evaluator.end_training()
        while not self._task.done():
            self._evaluator.serve_cluster(keeps_workers=keeps_workers)
            cancel.check()
            wait([self._task], bounds.TICK_S)
        cancel.check()
        error: Error | None = self._task.result()
        return error

    def close(self) -> None:
        self._evaluator.stop()
        wait([self._task], bounds.CANCEL_STEP_S)
