"""Saves and restores what training changes in the model and optimizers outside their state dicts.

That covers frozen layers, `eval()` modes and gradients that are carried between steps. As with
`State`, a setting that the user has changed in the program wins over the checkpoint's value.
"""

from typing import Any

import lightning.pytorch as pl
import torch

from relight.integrations.lightning import attributes
from relight.training.state.parts import wrappers
from relight.training.state.parts.gradients import GradientsPart
from relight.training.state.parts.modes import Modes
from relight.training.state.parts.optimizers import OptimizerPart
from relight.training.state.parts.schedules import base_rates, with_rates
from relight.training.state.parts.torch_objects import TorchObjects


class SetUp(pl.Callback):
    """Tracks changes to the model and optimizers. It runs first, to see them as they were built."""

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # This callback removes itself, since a program may look up its own callbacks by index.
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]  # type: ignore[attr-defined]
        wrappers.settle_buckets(module if trainer.model is None else trainer.model)
        self._trainer, self._modes = trainer, Modes(module)
        self._attributes = attributes.summaries(trainer)
        self._optimizers = [_Optimizer(each) for each in trainer.optimizers]
        self._base_rates = [
            base_rates(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs
        ]
        # Automatic optimization never carries a gradient past a step.
        manual = [] if module.automatic_optimization else self._optimizers
        self._gradients = [_Gradients(each) for each in manual]

    def end_batch(self) -> None:
        for each in self._gradients:
            each.end_step()

    def capture(self) -> dict[str, Any]:
        self._modes.note_changes()
        return {
            "modes": self._modes.changed,
            "attributes": attributes.changed(self._trainer, self._attributes),
            "gradients": [each.capture() for each in self._gradients],
            "optimizers": [each.settings for each in self._optimizers],
            "base_rates": self._base_rates,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._modes.changed = saved["modes"]
        self._modes.restore()
        for each, gradients in zip(self._gradients, saved["gradients"], strict=False):
            each.put_back(gradients)
        attributes.warn_if_lost(self._trainer, saved["attributes"])

    def change_schedulers(self, states: list[Any], saved: dict[str, Any]) -> None:
        """Put changed base learning rates into the schedulers' states, before those are loaded."""
        rates = zip(saved["base_rates"], self._base_rates, strict=False)
        for index, (old, new) in enumerate(rates):
            if old != new:
                states[index] = with_rates(states[index], new)

    def change_optimizers(self, saved: dict[str, Any]) -> None:
        """Apply the settings that the user has changed, after the optimizers' states are loaded."""
        for each, settings in zip(self._optimizers, saved["optimizers"], strict=False):
            each.change_from(settings)


class _Optimizer(OptimizerPart):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(type(optimizer).__name__, optimizer, TorchObjects({}))
        self.settings = self._settings

    def change_from(self, saved: list[Any]) -> None:
        for group, old, new in zip(self.target.param_groups, saved, self.settings, strict=False):
            self._apply_changes(group, old, new)


class _Gradients(GradientsPart):
    def capture(self) -> dict[str, Any]:
        return {"carried": self._state(), "is_kept": self._is_kept}

    def put_back(self, saved: dict[str, Any]) -> None:
        self._load(saved["carried"])
        self._is_kept, self._last_seen = saved["is_kept"], self._first()
