"""Lightning's training loops, changed to save between steps or epochs and to resume there.

At those points nothing is half done, so a resume needs none of Lightning's logic for restarts.
`FitLoop` turns that logic off, restores the state, and enters the loops as if they had never been
left. It has `checkpoints` write each save, and `fetcher` find the place in the data.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parallel import DistributedDataParallel

from relight.integrations.lightning import internals, kept_models, loaders, logged, randomness
from relight.integrations.lightning.checkpoints import Checkpoints, Progress
from relight.integrations.lightning.fetcher import Fetcher
from relight.integrations.lightning.inexact import warn
from relight.integrations.lightning.reports import Reports
from relight.training import calls, generators


class EpochLoop(internals.EpochLoop):
    """Calls `end_batch` after each batch and its validation.

    The argument is true if the batch completed an optimizer step and the epoch is not over.
    """

    def __init__(self, trainer: pl.Trainer, end_batch: Callable[[bool], None]) -> None:
        super().__init__(trainer, trainer.min_steps, trainer.max_steps)
        self.is_resumed = False
        """Whether the next call of `run` continues an epoch instead of starting one."""
        self._end_batch = end_batch
        self._step_before = 0

    def reset(self) -> None:
        if not self.is_resumed:
            super().reset()

    def on_run_start(self, data_fetcher: internals.DataFetcher) -> None:
        if not self.is_resumed:
            super().on_run_start(data_fetcher)
            if isinstance(data_fetcher, Fetcher):
                data_fetcher.note_first_batch_idx()
        self.is_resumed = False
        self._step_before = self.global_step

    def on_advance_end(self, data_fetcher: internals.DataFetcher) -> None:
        super().on_advance_end(data_fetcher)
        has_stepped, self._step_before = self.global_step != self._step_before, self.global_step
        self._end_batch(has_stepped and not self.done)

    @property
    def is_cut_short(self) -> bool:
        """Whether `max_steps` has ended the epoch before its last batch."""
        batches = self.batch_progress
        is_last = (
            batches.is_last_batch or batches.current.ready == self.trainer.num_training_batches
        )
        return 0 <= self.max_steps <= self.global_step and not is_last


class FitLoop(internals.FitLoop):
    """The loop over epochs. A resume is in progress while `checkpoints.progress` is set."""

    epoch_loop: EpochLoop

    def __init__(self, trainer: pl.Trainer, checkpoints: Checkpoints, reports: Reports) -> None:
        self._checkpoints, self._reports = checkpoints, reports
        epoch_loop = EpochLoop(trainer, self._end_batch)
        super().__init__(
            trainer, lambda: Fetcher(trainer, is_held=checkpoints.progress is not None)
        )
        self.epoch_loop = epoch_loop
        self._loaders_built_with: generators.Generators | None = None

    @property
    def skip(self) -> bool:
        # A run that is resumed after its last step still has its `on_train_end` hooks to call.
        return self._checkpoints.progress is None and super().skip

    def load_state_dict(self, state_dict: dict[str, Any], prefix: str = "") -> None:
        super().load_state_dict(state_dict, prefix)
        if self._checkpoints.progress:
            # This turns off the sanity check, whose hooks could change the restored state.
            self.epoch_loop.val_loop.restarting = True

    def setup_data(self) -> None:
        # A reload that is due must wait until the generators are restored.
        is_due = self.is_reload_due and self._checkpoints.progress is None
        if not self.has_train_loaders or is_due:
            self._loaders_built_with = generators.capture()
            super().setup_data()

    def run(self) -> None:
        if progress := self._checkpoints.progress:
            self.forget_restart()
            self._rebuild_loaders(progress)
            if progress["is_cut_short"] and not self.epoch_loop.is_cut_short:
                self._reopen_epoch(progress)
        super().run()

    def on_run_start(self) -> None:
        super().on_run_start()
        if (progress := self._checkpoints.progress) and not progress["is_mid_epoch"]:
            if isinstance(self.fetcher, Fetcher) and progress["data"]:
                self.fetcher.resume_after_epoch(progress["data"])
            self._restore(progress)

    def on_run_end(self) -> None:
        if progress := self._checkpoints.progress:  # a lowered limit has left nothing to train
            self._restore(progress)
        super().on_run_end()
        if self.trainer.is_global_zero and calls.restore():
            kept_models.warn_of_lost_files(self.trainer)

    def on_advance_start(self) -> None:
        if progress := self._checkpoints.progress:
            self._enter_epoch(progress)
        else:
            super().on_advance_start()

    def on_advance_end(self) -> None:
        super().on_advance_end()
        if self._is_saving and (self._is_due() or self._is_ending()):
            self._save(is_mid_epoch=False)

    def _end_batch(self, is_between_steps: bool) -> None:
        # In an epoch that was resumed from the user's `ckpt_path`, Lightning would not step a
        # plateau scheduler. A resume from this batch would step it, and the two must agree.
        self.end_own_restart()
        if self._is_saving:
            self._checkpoints.set_up.end_batch()
            if is_between_steps and self._is_due():
                self._save(is_mid_epoch=True)

    @property
    def _is_saving(self) -> bool:
        """Whether this fit saves. Lightning's tuners remove the callbacks for their trial runs."""
        return self._reports in self.trainer.callbacks  # type: ignore[attr-defined]

    def _is_due(self) -> bool:
        """Mark the step boundary, and return whether to save at it. Every rank calls this."""
        step = self.trainer.global_step
        self._checkpoints.checks.end_step()
        return calls.should_save(step) or self._reports.validated_step == step

    def _is_ending(self) -> bool:
        trainer = self.trainer
        return (
            trainer.should_stop
            or 0 <= trainer.max_steps <= trainer.global_step
            or trainer.current_epoch == trainer.max_epochs
        )

    def _save(self, *, is_mid_epoch: bool) -> None:
        trainer, validation = self.trainer, self.val_loaders
        scores = self._reports.scores(trainer)
        progress = {
            "is_mid_epoch": is_mid_epoch,
            "is_cut_short": self.epoch_loop.is_cut_short,
            "should_stop": trainer.should_stop,
            "validated_step": self._reports.validated_step,
            "train_loaders_epoch": self.train_loaders_epoch,
            "train_loaders_generators": (
                self._loaders_built_with if trainer.reload_dataloaders_every_n_epochs else None  # type: ignore[attr-defined]
            ),
            "val_loaders_epoch": self.val_loaders_epoch,
            "val_loaders": None if validation is None else loaders.capture(validation),
            "data": self.fetcher.place() if isinstance(self.fetcher, Fetcher) else None,
            "module_generators": randomness.capture_own(trainer.lightning_module, depth=1),
            # DDP skips one broadcast of the buffers after a validation, and so must a resume.
            "broadcasts_next": getattr(trainer.model, "require_forward_param_sync", True),
            "logged": logged.capture(trainer),
            "generators": generators.capture(),
        }
        self._checkpoints.save(progress, scores)

    def _enter_epoch(self, progress: Progress) -> None:
        """Go to the saved place within the epoch."""
        fetcher, place = self.fetcher, progress["data"]
        if not isinstance(fetcher, Fetcher) or place is None:
            warn(
                "a training_step that takes `dataloader_iter` starts this epoch's data again. "
                "Have it take a batch."
            )
            self._repeat_epoch_start()
            assert fetcher is not None
            fetcher.fetched += self.epoch_loop.batch_progress.current.ready
        else:
            fetcher.may_resume_itself = self._checkpoints.has_dataset_places
            fetcher.resume_within_epoch(place, self._repeat_epoch_start)
        self._restore(progress)
        self.epoch_loop.is_resumed = True

    def _repeat_epoch_start(self) -> None:
        """Call the epoch-start hooks again, and undo their changes to the restored state."""
        counts = self.epoch_progress.state_dict()
        super().on_advance_start()
        if _has_epoch_start_hook(self.trainer):
            self._checkpoints.restore_again()
            self.forget_restart()
        self.epoch_progress.load_state_dict(counts)

    def _restore(self, progress: Progress) -> None:
        trainer = self.trainer
        self._checkpoints.end_resume()
        trainer.should_stop = progress["should_stop"]
        randomness.restore_own(trainer.lightning_module, progress["module_generators"], depth=1)
        if isinstance(trainer.model, DistributedDataParallel):
            trainer.model.require_forward_param_sync = progress["broadcasts_next"]
        logged.restore(trainer, progress["logged"])
        self._reports.resume(trainer, progress["validated_step"])
        if progress["generators"]:
            generators.restore(progress["generators"])
        else:  # a new rank, which must not repeat another rank's draws
            generators.seed(f"{trainer.global_step}/{trainer.global_rank}")

    def _rebuild_loaders(self, progress: Progress) -> None:
        """Request the loaders again, as in the epoch in which Lightning last requested them."""
        trainer, val_loop = self.trainer, self.epoch_loop.val_loop
        if progress["train_loaders_generators"]:
            self.forget_train_loaders()
            generators.restore(progress["train_loaders_generators"])
        with self._in_epoch(progress["train_loaders_epoch"]):
            self.setup_data()
        if progress["val_loaders"] is not None:
            trainer.validating = True
            with self._in_epoch(progress["val_loaders_epoch"]):
                val_loop.setup_data()
            trainer.training = True
            self.val_loaders_epoch = progress["val_loaders_epoch"]
            if self.val_loaders is not None:
                loaders.restore(self.val_loaders, progress["val_loaders"])

    @contextlib.contextmanager
    def _in_epoch(self, epoch: float) -> Iterator[None]:
        """Make `trainer.current_epoch` return `epoch` within the block."""
        counts = self.epoch_progress.state_dict()
        self.epoch_progress.reset()
        self.epoch_progress.increment_by(int(max(epoch, 0)))
        yield
        self.epoch_progress.load_state_dict(counts)

    def _reopen_epoch(self, progress: Progress) -> None:
        """Continue an epoch that `max_steps` had cut short, now that the limit has been raised."""
        progress["is_mid_epoch"] = True
        for counts in (self.epoch_progress.current, self.epoch_progress.total):
            counts.processed -= 1  # type: ignore[attr-defined]
            counts.completed -= 1


def _has_epoch_start_hook(trainer: pl.Trainer) -> bool:
    callbacks = [c for c in trainer.callbacks if not isinstance(c, ProgressBar)]  # type: ignore[attr-defined]
    return is_overridden("on_train_epoch_start", trainer.lightning_module) or any(
        is_overridden("on_train_epoch_start", callback, pl.Callback) for callback in callbacks
    )
