"""Stores the Trainer's own checkpoints, for a Trainer that the engine cannot serve.

A callback asks the Trainer to save whenever relight wants a checkpoint, and then saves the folder
that the Trainer wrote. A resume restores only what the Trainer itself restores.
"""

from typing import Any

from transformers import Trainer, TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput

from relight.integrations.transformers import output_dir
from relight.integrations.transformers.reporter import Reporter
from relight.training import calls
from relight.training.folders import save_folders
from relight.training.session import not_exact, warn
from relight.training.state.checks.numbers import NumberChecks


def train(trainer: Trainer, obstacle: str, options: dict[str, Any]) -> TrainOutput:
    say = not_exact if calls.restore() else warn
    say(
        f"{obstacle}. Until then a resume may lose the callbacks' state, the best model and the "
        "place in the data, and saves are slower."
    )
    trainer.add_callback(saver := _FolderSaver(trainer))
    try:
        return trainer.train(**options)
    except _NothingLeft:
        trainer.is_in_train = False
        return TrainOutput(trainer.state.global_step, 0.0, {})
    finally:
        trainer.remove_callback(saver)


class _NothingLeft(Exception):
    """Stops a Trainer that resumes at its last step, which would otherwise take one more."""


class _FolderSaver(Reporter):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer
        self._own_save_step: int | None = None
        """The last step at which the Trainer's own `save_strategy` asked for a save."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_train_begin(args, state, control)
        self._checks = NumberChecks(self._trainer.model_wrapped, self._trainer.optimizer)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            raise _NothingLeft
        super().on_step_begin(args, state, control)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._note_own_save(state, control)
        self._checks.replicas.end_step()
        if calls.should_save(state.global_step) or control.should_training_stop:
            control.should_save = True

    def on_epoch_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._note_own_save(state, control)

    def on_evaluate(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        control.should_save = True  # `checkpoint.best` may choose this step's weights

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._checks.before_save(step := state.global_step)
        folder = output_dir.of(self._trainer, step)
        is_wanted = step in (self._own_save_step, state.best_global_step)
        save_folders(folder, step=step, metrics=self.metrics, remove=not is_wanted)

    def _note_own_save(self, state: TrainerState, control: TrainerControl) -> None:
        if control.should_save:
            self._own_save_step = state.global_step
