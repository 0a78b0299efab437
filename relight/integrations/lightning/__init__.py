"""A Lightning `Trainer` that resumes exactly, and saves and reports through relight.

Lightning takes its own checkpoints inside hooks, so a resume has to guess what was left undone.
This `Trainer` saves only between two steps or two epochs, and resumes at exactly that point. Beside
Lightning's checkpoint file, each rank stores the state that the file lacks.

`loops` decides when to save and directs a resume. `checkpoints` writes and reads the checkpoints,
in the format of `files`. `fetcher` returns to the saved place in the data, with the help of
`loaders` and `randomness`. `reports` passes logged metrics on to the controller.

Five modules add to a checkpoint: `ranks` the state that differs by rank, `logged` the running
metrics, `set_up` the changes to the model and optimizers, `kept_models` the best models, and
`weights` the live weights, which it also verifies. `attributes` and `inexact` warn of what a resume
loses. Lightning has no public API for this, and `internals` holds all use of its private names.
"""

import re
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch.strategies import ParallelStrategy

from relight.integrations.lightning import internals
from relight.integrations.lightning.checkpoints import Checkpoints
from relight.integrations.lightning.loops import FitLoop
from relight.integrations.lightning.reports import Reports
from relight.training import calls
from relight.training.session import Session, current, not_exact, warn

__all__ = ["Trainer"]

_fitted_in: Session | None = None
"""The session in which `fit` was last called. It reveals a second fit in the same attempt."""


class Trainer(pl.Trainer):
    """Takes Lightning's arguments. The job decides `accelerator`, `devices` and `num_nodes`."""

    callbacks: list[pl.Callback]

    def __init__(self, **options: Any) -> None:
        _refuse_if_sharded(options.get("strategy", "auto"))
        context = calls.context()
        device = context.device
        devices = 1 if device.type == "cpu" else [device.index or 0]
        options |= {"accelerator": device.type, "devices": devices, "num_nodes": 1}
        if context.world_size > 1:
            if options.get("strategy", "auto") == "auto":
                options["strategy"] = "ddp"
            plugins = options.get("plugins") or []
            plugins = plugins if isinstance(plugins, list) else [plugins]
            options["plugins"] = [*plugins, _JobRanks()]
        super().__init__(**options)
        if isinstance(self.strategy, ParallelStrategy):
            # Lightning counts replicas as devices times nodes, which uneven nodes would break.
            self.strategy.parallel_devices = [device] * context.world_size
        self.callbacks.append(reports := Reports())
        self._checkpoints = Checkpoints(self)
        self._checkpoints.install()
        self.fit_loop = FitLoop(self, self._checkpoints, reports)

    def fit(
        self,
        model: pl.LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: pl.LightningDataModule | None = None,
        ckpt_path: Any = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train, or resume. `ckpt_path` is used only until the run has its own checkpoint."""
        self._checkpoints.begin_fit(may_unpickle=weights_only is False)
        if not any(map(internals.is_tuning, self.callbacks)):
            _warn_of_second_fit()
            self.callbacks.insert(0, self._checkpoints.set_up)
            if self.global_step == 0 and (checkpoint := calls.restore()):
                ckpt_path = self._checkpoints.resume_from(checkpoint)
        super().fit(model, train_dataloaders, val_dataloaders, datamodule, ckpt_path, weights_only)


def _refuse_if_sharded(strategy: object) -> None:
    kind = type(strategy)
    names = [strategy] if isinstance(strategy, str) else [base.__name__ for base in kind.__mro__]
    if any(re.search("deepspeed|fsdp|modelparallel", name, re.IGNORECASE) for name in names):
        current().mistake(
            f"relight's Lightning Trainer cannot save the shards of the strategy {names[0]}. Use "
            "ddp, or fully_shard with State, or Lightning's own Trainer under `relight launch`."
        )


def _warn_of_second_fit() -> None:
    global _fitted_in
    if _fitted_in is current():
        say = not_exact if calls.restore() else warn
        say(
            "this is the run's second fit, so a resume will not be exact: every fit would go on "
            "from the newest checkpoint. Give each fit a run of its own."
        )
    _fitted_in = current()


class _JobRanks(TorchElasticEnvironment):
    """Has Lightning take its ranks from the environment variables that relight sets."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Accept any number of devices and nodes, since the job decides those."""
