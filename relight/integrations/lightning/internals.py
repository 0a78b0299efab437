"""Every private name of Lightning and torchmetrics that relight relies on, and its patches of them.

Lightning has no public way to save between two steps and resume there, so relight replaces its
loops, its fetcher and its checkpoint connector with subclasses of the classes here. That is why the
`lightning` extra pins one minor version. The contract tests are in
`tests/integrations/test_lightning_internals.py`.
"""

import copy
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.loops import fetchers, fit_loop, training_epoch_loop
from lightning.pytorch.trainer.connectors import checkpoint_connector
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning.pytorch.utilities import combined_loader
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from torchmetrics import Metric

DataFetcher = fetchers._DataFetcher
PrefetchingFetcher = fetchers._PrefetchDataFetcher
EpochLoop = training_epoch_loop._TrainingEpochLoop

LAST_STEP_SAVED = "_last_global_step_saved"
UNSAVED_OF_MODEL_CHECKPOINT = (
    "current_score",
    LAST_STEP_SAVED,
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)
"""The attributes of a `ModelCheckpoint` that its `load_state_dict` does not restore."""
BACK_REFERENCES = ("_iterator", "trainer", "_trainer")
"""The attributes that lead from a loader to its iterator, and from a module to its trainer."""
LOGGER_STATE = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    # Without these, the next `self.log` would assume that an epoch has begun, and reset the sums.
    "_current_fx",
    "_first_loop_iter",
)
RESULT_STATE = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")


def is_tuning(callback: pl.Callback) -> bool:
    """Return whether a `Tuner` added this callback, so that the fit ends after its search."""
    return isinstance(callback, BatchSizeFinder | LearningRateFinder) and callback._early_exit


# The checkpoint connector and the loops.


class Connector(checkpoint_connector._CheckpointConnector):
    def install(self) -> None:
        """Replace the trainer's own checkpoint connector with this one."""
        self.trainer._checkpoint_connector = self

    @property
    def loaded(self) -> dict[str, Any]:
        """The checkpoint that is being restored."""
        return self._loaded_checkpoint

    def set_loaded(self, file: Any, checkpoint: dict[str, Any]) -> None:
        """Do what `resume_start` does, with a checkpoint that has been read already."""
        self._ckpt_path, self._loaded_checkpoint = file, checkpoint


class FitLoop(fit_loop._FitLoop):
    def __init__(self, trainer: pl.Trainer, new_fetcher: Callable[[], DataFetcher]) -> None:
        """Create a loop that uses `new_fetcher()` instead of Lightning's prefetching fetcher."""
        self._new_fetcher = new_fetcher
        super().__init__(trainer, trainer.min_epochs, trainer.max_epochs)

    @property
    def _data_fetcher(self) -> DataFetcher | None:
        return self.fetcher

    @_data_fetcher.setter
    def _data_fetcher(self, fetcher: DataFetcher | None) -> None:
        """Swap in our fetcher. Lightning creates and starts its own with no hook in between."""
        self.fetcher = self._new_fetcher() if type(fetcher) is PrefetchingFetcher else fetcher

    @property
    def has_train_loaders(self) -> bool:
        return self._combined_loader is not None

    @property
    def is_reload_due(self) -> bool:
        return self._should_reload_train_dl

    def forget_train_loaders(self) -> None:
        self._combined_loader = None

    @property
    def val_loaders(self) -> list[Any] | None:
        combined = self.epoch_loop.val_loop._combined_loader
        return None if combined is None else combined.flattened

    @property
    def train_loaders_epoch(self) -> float:
        """The epoch in which Lightning last requested the training loaders."""
        return self._last_train_dl_reload_epoch

    @property
    def val_loaders_epoch(self) -> float:
        return self.epoch_loop.val_loop._last_val_dl_reload_epoch

    @val_loaders_epoch.setter
    def val_loaders_epoch(self, epoch: float) -> None:
        self.epoch_loop.val_loop._last_val_dl_reload_epoch = epoch

    def end_own_restart(self) -> None:
        """Clear this loop's `restarting` flag. The public setter also clears the inner loops'."""
        self._restarting = False

    def forget_restart(self) -> None:
        """Turn off everything that Lightning would do because a checkpoint was loaded."""
        self._combined_loader_states_to_load = []
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()


# Loaders.


def measure(combined: CombinedLoader) -> None:
    """Make `len(combined)` work, without starting a loader as `iter(combined)` would."""
    kind = combined_loader._SUPPORTED_MODES[combined._mode]["iterator"]
    combined._iterator = kind(combined.flattened, combined.limits)


def skip_indices(combined: CombinedLoader, count: int) -> None:
    """Advance the only `DataLoader`'s sampler by `count` batches, without loading any samples."""
    [iterator] = combined._iterator.iterators  # type: ignore[union-attr]
    for _ in range(count):
        iterator._next_index()  # type: ignore[union-attr]


# Running metrics.


def logger_state(trainer: pl.Trainer) -> dict[str, Any]:
    return {name: getattr(trainer._logger_connector, name) for name in LOGGER_STATE}


def set_logger_state(trainer: pl.Trainer, state: dict[str, Any]) -> None:
    vars(trainer._logger_connector).update(state)


def metric_state(metric: Metric) -> dict[str, Any]:
    return {**metric.metric_state, "_update_count": metric.update_count}


def set_metric_state(metric: Metric, state: dict[str, Any]) -> None:
    # The state is copied, since a collection's metrics share tensors and each would add to them.
    vars(metric).update(copy.deepcopy(state), _computed=None)


def results(trainer: pl.Trainer) -> dict[str, Any]:
    """Return what `self.log` has accumulated in this epoch's training steps, as plain data."""
    return {key: _captured(each) for key, each in trainer.fit_loop.epoch_loop._results.items()}


def set_result(trainer: pl.Trainer, key: str, saved: Any, metrics: dict[str, Metric]) -> None:
    """Restore one entry of `results`. The entry may refer to one of the module's `metrics`."""
    meta = result._Metadata(**saved["meta"])
    meta.sync = result._Sync(trainer.strategy.reduce, **saved["sync"])
    rebuilt = result._ResultMetric(meta, saved["is_tensor"]).to(trainer.strategy.root_device)
    vars(rebuilt).update(saved["state"])
    if not rebuilt.is_tensor:
        rebuilt.value = metrics[saved["meta"]["metric_attribute"]]
    trainer.fit_loop.epoch_loop._results[key] = rebuilt


def _captured(logged: result._ResultMetric) -> dict[str, Any]:
    meta, sync = logged.meta, logged.meta.sync
    arguments = {field.name: getattr(meta, field.name) for field in fields(meta)}
    del arguments["_sync"]
    state = {name: getattr(logged, name) for name in RESULT_STATE if hasattr(logged, name)}
    if not logged.is_tensor:
        state.pop("value", None)
    return {
        "meta": arguments | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "has_own_group": sync.group is not None,
        "is_tensor": logged.is_tensor,
        "state": state,
    }
