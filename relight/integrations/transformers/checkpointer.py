"""Decides when a Trainer's run is saved, and carries out its saves and its resume.

A step is saved once the next step's batches have been read, or when training ends. Everything that
belongs to the step is over by then: its logs, its evaluation, the Trainer's own save and the end of
its epoch. A resume therefore has no unfinished work, and always starts at the same point in the
loop.
"""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME

from relight.integrations.numbers import NumberChecks
from relight.integrations.transformers import callbacks, files, internals, output_dir, settings
from relight.integrations.transformers.model import ModelExtras
from relight.integrations.transformers.omissions import Omissions
from relight.integrations.transformers.reader import Reader
from relight.integrations.transformers.reporter import Reporter
from relight.training import calls
from relight.training.session import Checkpoint, current, not_exact, rank_file, warn
from relight.training.state import formats
from relight.training.state.checks import loadable
from relight.training.state.fingerprints import hashing_once

RUN_FILE = f"{output_dir.ADDED}run.json"
Method = Callable[..., Any]


class Checkpointer(Reporter):
    """A callback that also hooks the Trainer's methods, at the points that no callback sees.

    Each hook receives the Trainer's original method, followed by the arguments of the call.
    """

    def __init__(self, trainer: Trainer, checkpoint: Checkpoint | None) -> None:
        super().__init__()
        self._trainer, self._checkpoint = trainer, checkpoint
        self._saved_run, self._saved_rank, saved_place = _read(checkpoint)
        self._reader = Reader(trainer, saved_place)
        self._callbacks = callbacks.Callbacks(trainer)
        self._model = ModelExtras(trainer)
        self._settings: settings.Settings = {}
        self._epochs = self._first_step = self._began_at = 0
        self._is_due = self._has_epoch_ended = False
        self._omissions: Omissions | None = None
        self._problems: list[str] = []
        """The warnings about state that a resume from this attempt's checkpoints will lose."""
        self._is_proved_readable = False
        self._trainer_saved_at: int | None = None
        self._until_first_epoch = ExitStack()

    def attach(self, undo: ExitStack) -> None:
        """Install the hooks and this callback. Closing `undo` removes them."""
        hooks: dict[str, Method] = {
            internals.PLAN: self._plan,
            internals.CHOOSE_PLACE: self._choose_place,
            internals.CREATE_SCHEDULER: self._note_settings,
            internals.LOAD_GENERATORS: self._load_generators,
            internals.READ_BATCHES: self._read_batches,
            internals.AFTER_STEP_OR_EPOCH: self._after_step_or_epoch,
            internals.LOG: self._log,
        }
        if self._checkpoint:
            has_optimizer = OPTIMIZER_NAME in self._checkpoint.files
            is_standard = has_optimizer and not internals.overrides(
                self._trainer, internals.LOAD_OPTIMIZER
            )
            hooks[internals.LOAD_OPTIMIZER] = functools.partial(self._load_optimizer, is_standard)
        for name, hook in hooks.items():
            undo.enter_context(internals.hooked(self._trainer, name, hook))
        undo.enter_context(self._until_first_epoch)
        self._trainer.add_callback(self)
        undo.callback(self._trainer.remove_callback, self)
        self._callbacks.load_state_dict(self._saved_rank.get("callbacks", {}))

    # The start of an attempt, in the order of the Trainer's calls.

    def _plan(self, plan: Method, args: TrainingArguments, loader: Any, *more: Any) -> Any:
        self._epochs, steps_per_epoch, *rest, max_steps = plan(args, loader, *more)
        step = self._checkpoint.step if self._checkpoint else 0
        stopped_early = self._saved_run.get("stopped_early") and (
            self._saved_rank["callback_arguments"] == self._callbacks.arguments
        )
        if stopped_early:
            warn(
                f"a callback stopped training at step {step}, so it stays stopped. "
                "To go on, change or remove EarlyStoppingCallback, or start a new run."
            )
        if stopped_early or (self._checkpoint and step >= max_steps):
            # Given zero epochs, the Trainer goes straight to its end, where it loads the best
            # model. Otherwise it would take one more step before it checks whether it is done.
            return 0, steps_per_epoch, *rest, max_steps
        self._reader.plan(loader, steps_per_epoch)
        return self._epochs, steps_per_epoch, *rest, max_steps

    def _choose_place(self, choose: Method, *arguments: Any, **options: Any) -> Any:
        place, saved = choose(*arguments, **options), self._reader.saved
        return (saved.epoch, saved.batches) if saved else place

    def _note_settings(self, create: Method, *arguments: Any, **options: Any) -> Any:
        scheduler = create(*arguments, **options)
        self._settings = settings.of(self._trainer)  # before the checkpoint overwrites them
        return scheduler

    def _load_optimizer(self, is_standard: bool, load: Method, folder: str) -> None:
        """Load the optimizer, and then restore and verify this rank's own tensors.

        This is the Trainer's last load, and no callback has changed the model yet.
        """
        if is_standard:
            files.load_optimizer(self._trainer, Path(folder))
        else:
            load(folder)
        # It is popped because `auto_find_batch_size` calls this again without reloading the model.
        files.restore_replica(self._trainer, self._saved_rank.pop("replica", {}))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_train_begin(args, state, control)
        self._first_step = self._began_at = state.global_step
        self._omissions = None
        self._files = files.TrainerFiles(self._trainer)
        self._checks = NumberChecks(self._trainer.model_wrapped, [self._trainer.optimizer])
        self._reader.begin_training()
        self._model.settle_buckets()
        if self._checkpoint:
            state.num_train_epochs = self._epochs
            state.compute_steps(args, state.max_steps)  # the current intervals, not the saved ones
            state.stateful_callbacks = callbacks.exported(self._trainer)
            self._until_first_epoch.enter_context(internals.replaced(args, "eval_on_start", False))
        if self._checkpoint and (run := self._saved_run):
            self._first_step = run["first_step"]
            settings.apply_changes(self._trainer, run["settings"], self._settings)
            output_dir.restore(self._trainer, self._checkpoint, run["best"], run["in_output_dir"])
            internals.restore_running_sums(self._trainer, self._saved_rank["sums"])
            self._restore_callbacks_and_model()
            for problem in self._saved_rank.get("problems", ()):
                not_exact(f"step {state.global_step} was saved with this warning: {problem}")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._until_first_epoch.close()
        self._has_epoch_ended = False
        self._reader.begin_epoch()

    def _load_generators(self, load: Method, *arguments: Any, **options: Any) -> None:
        if not self._reader.is_replaying:
            load(*arguments, **options)

    def _restore_callbacks_and_model(self) -> None:
        self._callbacks.load_state_dict(self._saved_rank["callbacks"])
        self._model.load_state_dict(self._saved_rank["model"])

    # Training.

    def _read_batches(
        self, get: Method, iterator: Iterator[Any], *more: Any, **options: Any
    ) -> Any:
        if self._omissions is None:  # the attempt's first read
            # The callbacks have just seen this epoch begin a second time, and may have reacted.
            if self._saved_run.get("in_epoch"):
                self._restore_callbacks_and_model()
            self._omissions = Omissions(self._trainer)
        result = self._reader.read(lambda batches: get(batches, *more, **options), iterator)
        step = self._trainer.state.global_step
        if result[0] and step > self._began_at:
            self._checks.end_step()
            if calls.should_save(step) or self._is_due:
                self._save(is_last=False)
        return result

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_step_begin(args, state, control)
        if self._omissions is None:
            current().mistake(
                f"{type(self._trainer).__name__} has a training loop that does not call "
                "get_batch_samples(), so nothing would be saved. Read its batches with that."
            )

    def on_evaluate(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        # An evaluated step is saved, since `checkpoint.best` may choose its weights.
        self._is_due = state.global_step > self._began_at

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._is_due, self._trainer_saved_at = True, state.global_step

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_epoch_ended = True
        current().end_epoch(state.global_step)

    def _after_step_or_epoch(self, finish: Method, *arguments: Any, **options: Any) -> None:
        finish(*arguments, **options)
        is_last = (
            self._trainer.control.should_training_stop or self._reader.epoch + 1 >= self._epochs
        )
        if self._has_epoch_ended and is_last:
            calls.should_save(self._trainer.state.global_step)  # a stop may be waiting for this
            self._save(is_last=True)

    def _log(self, log: Method, logs: dict[str, Any], *more: Any, **options: Any) -> None:
        if self._saved_run and {"train_loss", "train_runtime"} <= logs.keys():
            # The Trainer has divided the whole run's loss by the steps of this attempt.
            steps = max(self._trainer.state.global_step - self._first_step, 1)
            logs["train_loss"] = internals.total_loss(self._trainer) / steps
        log(logs, *more, **options)

    def _save(self, *, is_last: bool) -> None:
        trainer, rank = self._trainer, calls.context().rank
        step, self._is_due = trainer.state.global_step, False
        with hashing_once():
            self._checks.before_save(step)
            replica = self._files.replica()
        reader = self._reader.state_dict(between_steps=is_last)
        own: dict[str, Any] = {
            "callbacks": self._callbacks.state_dict(),
            "callback_arguments": self._callbacks.arguments,
            "model": self._model.state_dict(),
            "replica": replica,
            "sums": internals.running_sums(trainer),
        }
        own["problems"] = self._warn_of_problems()
        own_file, place_file = _files_of(rank)
        if not self._is_proved_readable:
            loadable.prove_readable({own_file: own})
            if rank == 0:
                self._files.prove_readable()
            self._is_proved_readable = True
        added = {own_file: formats.writer(own_file, own), place_file: formats.json_writer(reader)}
        has_folder = self._trainer_saved_at == step
        if rank == 0:
            is_early = step < trainer.state.max_steps
            run = {
                "first_step": self._first_step,
                "stopped_early": trainer.control.should_training_stop and is_early,
                "in_epoch": bool(reader["place"]["batches"] or not is_last),
                "settings": self._settings,
                "best": output_dir.best_name(trainer),
                "in_output_dir": has_folder,
            }
            added |= {RUN_FILE: formats.json_writer(run)} | output_dir.best_files(trainer)
        metrics, _ = calls.checked(self.metrics, step)
        self._files.save(added, metrics, has_folder=has_folder)

    def _warn_of_problems(self) -> list[str]:
        """Warn once of each thing that a resume will lose, and return all the warnings so far."""
        omitted = self._omissions.problems() if self._omissions else ()
        for problem in (*omitted, *self._callbacks.problems.values()):
            if problem not in self._problems:
                self._problems.append(problem)
                warn(problem)
        return self._problems


def _files_of(rank: int) -> tuple[str, str]:
    """Return the names of a rank's state file and of the file with its place in the data."""
    # The place is JSON, since torch takes tens of milliseconds to pickle the generators' lists.
    own, place = (output_dir.ADDED + rank_file(rank, name) for name in ("state.pt", "place.json"))
    return own, place


def _read(checkpoint: Checkpoint | None) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """Return the run's state, this rank's state and its place. A new rank gets rank 0's."""
    if checkpoint is None:
        return {}, {}, None
    if RUN_FILE not in checkpoint.files:
        not_exact(
            f"the checkpoint at step {checkpoint.step} holds only what the Trainer saves, so this "
            "resume may lose the callbacks' state, the best model and a stream's place, and it "
            "ignores a changed learning rate. Later checkpoints will be exact."
        )
        return {}, {}, None
    names = _files_of(calls.context().rank)
    own_file, place_file = names if names[0] in checkpoint.files else _files_of(0)
    run, place = (json.loads((checkpoint.path / f).read_bytes()) for f in (RUN_FILE, place_file))
    return run, formats.load(checkpoint.path / own_file), place
