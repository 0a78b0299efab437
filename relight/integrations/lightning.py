"""A Lightning `Trainer` that resumes, saves and reports through relight."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import ParallelStrategy

from relight.training import calls
from relight.training.folders import gathered, save_folders
from relight.training.metrics import reportable
from relight.training.session import current

FILE = "checkpoint.ckpt"


class Trainer(pl.Trainer):
    """Takes Lightning's arguments. The job decides `accelerator`, `devices` and `num_nodes`."""

    def __init__(self, **options: Any) -> None:
        context = calls.context()
        device = context.device
        devices = 1 if device.type == "cpu" else [device.index or 0]
        options |= {"accelerator": device.type, "devices": devices, "num_nodes": 1}
        if context.world_size > 1:
            if options.get("strategy", "auto") == "auto":
                options["strategy"] = "ddp"
            plugins = options.get("plugins") or []
            options["plugins"] = [*(plugins if isinstance(plugins, list) else [plugins]), _Ranks()]
        super().__init__(**options)
        if isinstance(self.strategy, ParallelStrategy):
            # Lightning counts replicas as devices times nodes, which uneven nodes would break.
            self.strategy.parallel_devices = [device] * context.world_size
        self.callbacks.append(_Saves())  # type: ignore[attr-defined]

    def fit(self, *arguments: Any, **options: Any) -> None:
        """A `ckpt_path` serves only until the run has a checkpoint of its own."""
        if (checkpoint := calls.restore()) and self.global_step == 0:
            options["ckpt_path"] = checkpoint.path / FILE
        super().fit(*arguments, **options)


class _Ranks(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Any layout will do."""


class _Saves(Checkpoint):
    """A `Checkpoint`, since Lightning calls those after all that could still change the state."""

    def __init__(self) -> None:
        self._last_step = 0
        self._validated_step: int | None = None
        self._reported: dict[str, Any] = {}

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, state: dict[str, Any]) -> None:
        state["relight_stopped_early"] = trainer.should_stop

    def on_load_checkpoint(self, trainer: pl.Trainer, module: Any, state: dict[str, Any]) -> None:
        if calls.restore():
            trainer.should_stop = state.get("relight_stopped_early", False)

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self._last_step = trainer.global_step
        if trainer.max_steps > 0:
            current().expect(trainer.max_steps)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._last_step:  # gradients are still accumulating
            calls.heartbeat()
            return
        self._last_step = trainer.global_step
        if trainer.global_step % max(trainer.log_every_n_steps, 1) == 0:  # type: ignore[attr-defined]
            self._report(trainer)
        # Resumed from an epoch's last batch, Lightning would skip its validation and end hooks.
        if not trainer.is_last_batch and calls.should_save(trainer.global_step):
            self._save(trainer)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        calls.heartbeat()

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        self._validated_step = trainer.global_step
        self._report(trainer)
        if trainer.state.fn == "fit" and not trainer.is_last_batch and not _is_mid_step(trainer):
            self._save(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        self._report(trainer)
        due = calls.should_save(trainer.global_step)
        if due or self._validated_step == trainer.global_step or _is_ending(trainer):
            self._save(trainer)

    def _report(self, trainer: pl.Trainer) -> None:
        # Lightning keeps each metric's last value for ever: only those logged since are news.
        metrics = trainer.callback_metrics
        news = {key: val for key, val in metrics.items() if val is not self._reported.get(key)}
        self._reported = dict(metrics)
        if news:
            calls.report(reportable(news), step=trainer.global_step)

    def _save(self, trainer: pl.Trainer) -> None:
        # An older validation's scores would make this checkpoint compete with another's merit.
        is_current = self._validated_step in (None, trainer.global_step)
        metrics = reportable(trainer.callback_metrics) if is_current else {}
        # Sharded strategies have every rank write to the path that rank 0 was given.
        folder = Path(gathered(tempfile.mkdtemp() if trainer.is_global_zero else "")[0])
        folder.mkdir(parents=True, exist_ok=True)
        try:
            trainer.save_checkpoint(folder / FILE, weights_only=False)
            save_folders(folder, step=trainer.global_step, metrics=metrics, remove=True)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _is_mid_step(trainer: pl.Trainer) -> bool:
    batches_done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    return batches_done % trainer.accumulate_grad_batches != 0


def _is_ending(trainer: pl.Trainer) -> bool:
    return (
        trainer.should_stop
        or 0 <= trainer.max_steps <= trainer.global_step
        or trainer.current_epoch + 1 == trainer.max_epochs
    )
