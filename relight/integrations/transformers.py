"""Has a Transformers `Trainer` resume, save and report through relight."""

from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput

from relight.training import calls
from relight.training.folders import save_folders
from relight.training.metrics import reportable
from relight.training.session import current


def train(trainer: Trainer, **options: Any) -> TrainOutput:
    """Call this in place of `trainer.train(**options)`. Subclasses of `Trainer` work too.

    A `resume_from_checkpoint` serves only until the run has a checkpoint of its own.
    """
    _check(trainer.args)
    if checkpoint := calls.restore():
        options["resume_from_checkpoint"] = str(checkpoint.path)
    trainer.add_callback(saves := _Saves())
    try:
        return trainer.train(**options)
    except _NothingLeft:
        trainer.is_in_train = False
        return TrainOutput(trainer.state.global_step, 0.0, {})
    finally:
        trainer.remove_callback(saves)


def _check(args: TrainingArguments) -> None:
    workers = calls.context().world_size
    if args.world_size != workers:
        current().mistake(
            f"the job has {workers} workers, but each Trainer would train alone. "
            "On CPUs, give TrainingArguments use_cpu=True."
        )
    if args.save_only_model:
        current().mistake("save_only_model leaves out what a resume needs: turn it off.")


class _NothingLeft(Exception):
    """Resumed from its last step, a Trainer would take one more before it looks."""


class _Saves(TrainerCallback):
    def __init__(self) -> None:
        self._metrics: dict[str, Any] = {}
        self._own_save_step: int | None = None
        """The last step at which the Trainer's own `save_strategy` asked for a save."""

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        current().expect(state.max_steps)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            raise _NothingLeft
        self._metrics = {}

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._note_own_save(state, control)
        if calls.should_save(state.global_step) or control.should_training_stop:
            control.should_save = True

    def on_epoch_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._note_own_save(state, control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        calls.heartbeat()

    def on_evaluate(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        control.should_save = True  # so that `checkpoint.best` has each score's weights

    def on_log(self, args: Any, state: TrainerState, control: Any, **others: Any) -> None:
        metrics = reportable(others["logs"])
        self._metrics |= metrics
        if state.is_world_process_zero:
            calls.report(metrics, step=state.global_step)

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        step = state.global_step
        folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")
        is_wanted = step in (self._own_save_step, state.best_global_step)
        save_folders(folder, step=step, metrics=self._metrics, remove=not is_wanted)

    def _note_own_save(self, state: TrainerState, control: TrainerControl) -> None:
        if control.should_save:
            self._own_save_step = state.global_step
