"""Lets an optimizer setting that the user has changed win over the saved one.

Each checkpoint records the settings that the optimizer and scheduler were built with. At a resume,
`checkpointer` compares them with the current ones, and applies only those that differ.
"""

from typing import Any

from transformers import Trainer

from relight.training.session import changed_on_purpose
from relight.training.state.parts.optimizers import apply_changed_settings
from relight.training.state.parts.schedules import base_rates, with_rates
from relight.training.state.trees import leaves

Settings = dict[str, Any]
"""The numbers that the optimizer and the scheduler were built with, as JSON values."""


def of(trainer: Trainer) -> Settings:
    groups = getattr(trainer.optimizer, "param_groups", [])
    schedule = trainer.lr_scheduler.state_dict() if trainer.lr_scheduler else {}
    return {
        "groups": [_numbers(group) for group in groups],
        "base_rates": base_rates(schedule),
    }


def apply_changes(trainer: Any, old: Settings, new: Settings) -> None:
    """Apply the settings that have changed. Call this once the checkpoint is loaded."""
    if old == new:
        return
    groups = trainer.optimizer.param_groups
    changes: dict[str, None] = {}
    for group, before, now in zip(groups, old["groups"], new["groups"], strict=False):
        changes |= dict.fromkeys(apply_changed_settings(group, before, now))

    rates = new["base_rates"] | {f"_last_lr.{i}": group["lr"] for i, group in enumerate(groups)}
    schedule = trainer.lr_scheduler.state_dict()
    trainer.lr_scheduler.load_state_dict(with_rates(schedule, rates))
    if changes:
        changed_on_purpose(f"the optimizer has changed: {', '.join(changes)}")


def _numbers(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in group.items()
        if all(isinstance(leaf, int | float) for _, leaf in leaves(value)) and key != "params"
    }
