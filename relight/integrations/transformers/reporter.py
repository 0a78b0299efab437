"""Reports a Trainer's progress and metrics to the controller.

`Reporter` is the base class of the callbacks in `checkpointer` and `fallback`.
"""

from typing import Any

from transformers import TrainerCallback, TrainerState

from relight.training import calls
from relight.training.metrics import reportable
from relight.training.session import current


class Reporter(TrainerCallback):
    def __init__(self) -> None:
        self.metrics: dict[str, Any] = {}
        """The metrics that have been logged since the last step began."""

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        current().expect(state.max_steps)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.metrics = {}

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        calls.heartbeat()

    def on_log(self, args: Any, state: TrainerState, control: Any, **others: Any) -> None:
        metrics = reportable(others["logs"])
        self.metrics |= metrics
        if state.is_world_process_zero:
            calls.report(metrics, step=state.global_step)
