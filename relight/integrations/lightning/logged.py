"""Saves and restores a rank's running metrics, from `self.log` and from torchmetrics.

Lightning does not save them, although schedulers and callbacks make decisions from them.
"""

from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.apply_func import move_data_to_device
from torchmetrics import Metric

from relight.integrations.lightning import internals
from relight.integrations.lightning.inexact import warn


def capture(trainer: pl.Trainer) -> dict[str, Any]:
    metrics = _torchmetrics(trainer).items()
    return {
        "connector": internals.logger_state(trainer),
        "results": internals.results(trainer),
        "torchmetrics": {name: internals.metric_state(metric) for name, metric in metrics},
    }


def restore(trainer: pl.Trainer, saved: dict[str, Any]) -> None:
    saved = move_data_to_device(saved, trainer.strategy.root_device)
    internals.set_logger_state(trainer, saved["connector"])
    metrics = _torchmetrics(trainer)
    for name, state in saved["torchmetrics"].items():
        if name in metrics:
            internals.set_metric_state(metrics[name], state)
    for key, result in saved["results"].items():
        if result["has_own_group"]:
            warn(
                f"the metric {key} has a sync_dist_group, so its sum starts again. "
                "Log it without that argument."
            )
        elif result["is_tensor"] or result["meta"]["metric_attribute"] in metrics:
            internals.set_result(trainer, key, result, metrics)


def _torchmetrics(trainer: pl.Trainer) -> dict[str, Metric]:
    modules = trainer.lightning_module.named_modules()
    return {name: module for name, module in modules if isinstance(module, Metric)}
