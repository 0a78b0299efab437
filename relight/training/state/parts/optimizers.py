"""What optimizers, schedulers and scalers need beyond `state_dict` and `load_state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from relight.training import torch_internals
from relight.training.session import Checkpoint, NotRescued, warn
from relight.training.state import shards
from relight.training.state.parts.part import Entry, Part, Snapshot, read
from relight.training.state.parts.tensors import TensorPart
from relight.training.state.trees import Key, dotted, leaves, mapped

if TYPE_CHECKING:
    from relight.training.state.parts.torch_objects import TorchObjects

ADD_EARLY = "build them before State, in a module that it is given"


class OptimizerPart(TensorPart):
    """Saves and restores an optimizer.

    Settings that the program has changed since the checkpoint win over the saved ones. Otherwise
    the saved learning rate would silently undo `resume --set`.
    """

    is_large = is_kept_equal = is_optimizer = True

    def __init__(self, name: str, target: torch.optim.Optimizer, objects: TorchObjects) -> None:
        super().__init__(name, target)
        self._objects = objects
        self._names_at_start = set(objects.named_parameters())
        self._settings = [_settings(group) for group in target.param_groups]

    def snapshot(self) -> Snapshot:
        entry = {"settings": self._settings, "added_groups": self._added_groups()}
        is_replicated = self._objects.are_replicated(self.parameters())
        return replace(super().snapshot(), entry=entry, is_replicated=is_replicated)

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        expected = set(self.target.defaults)
        settings = entry["settings"]
        known = len(self.target.param_groups) - len(settings)
        for names in entry.get("added_groups", [])[max(known, 0) :]:
            self._add_group(names)
        self.target.state.clear()  # or loading for a second time would hold two copies
        super().restore(checkpoint, entry)
        groups = self.target.param_groups
        if missing := sorted(expected - groups[0].keys()):
            raise ValueError(f"it is of another kind of optimizer, with no {', '.join(missing)}")
        for group, old, new in zip(groups, settings, self._settings, strict=False):
            self._apply_changes(group, old, new)

    def at_boundary(self) -> Any:
        return [{k: v for k, v in g.items() if k != "params"} for g in self.target.param_groups]

    def large_tensors(self) -> list[Any]:
        values = (value for each in self.target.state.values() for value in each.values())
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if any(map(shards.is_sharded, tensors)):
            raise NotRescued(f"{self.name} is sharded")
        return tensors

    def rescued(self, at_boundary: Any) -> Snapshot:
        snapshot = self.snapshot()
        if len(groups := snapshot.state["param_groups"]) != len(at_boundary):
            raise NotRescued(f"{self.name} has a new group")
        then = [group | settings for group, settings in zip(groups, at_boundary, strict=True)]
        return replace(snapshot, state=snapshot.state | {"param_groups": then})

    def watch_updates(self, before_update: Callable[[], None]) -> bool:
        if has_hooks := torch_internals.has_step_hooks(self.target):
            self.target.register_step_pre_hook(lambda *_: before_update())
        return has_hooks

    def weights(self) -> Iterator[tuple[str, Any]]:
        for index, parameter in enumerate(self.parameters()):
            yield f"parameter {index} of {self.name}", parameter
        yield from moments(self.name, self.target)

    def _layouts(self, saved: Any) -> Callable[[Key], Any]:
        # A fresh optimizer has no state yet, and a step to make some would count as a step.
        by_index = dict(enumerate(self.parameters()))
        return lambda key: by_index.get(key[1]) if key[0] == "state" else None

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    def _added_groups(self) -> list[list[str | None]]:
        """The names of the parameters in each group that training has added."""
        if not (added := self.target.param_groups[len(self._settings) :]):
            return []
        names = {id(each): name for name, each in self._objects.named_parameters().items()}
        groups = [[names.get(id(each)) for each in group["params"]] for group in added]
        if any(name not in self._names_at_start for group in groups for name in group):
            warn(
                f"this checkpoint cannot be resumed: {self.name} has a new group, whose parameters "
                f"State's modules did not have at the start: {ADD_EARLY}."
            )
        return groups

    def _add_group(self, names: list[str | None]) -> None:
        """Add a group again. A resumed epoch loop may then do so too, which is left out."""
        parameters = self._objects.named_parameters()
        if any(name not in parameters for name in names):
            raise ValueError(f"a group was added whose parameters State does not have: {ADD_EARLY}")
        restored, add = [parameters[name] for name in names if name], self.target.add_param_group
        has_names = "param_names" in self.target.param_groups[0]
        add({"params": list(zip(names, restored, strict=True)) if has_names else restored})

        def add_unless_restored(group: dict[str, Any]) -> None:
            given = group["params"]
            given = [given] if isinstance(given, torch.Tensor) else list(given)
            unnamed = (each[1] if isinstance(each, tuple) else each for each in given)
            if set(map(id, unnamed)) != set(map(id, restored)):
                add(group | {"params": given})

        self.target.add_param_group = add_unless_restored

    def _apply_changes(self, group: dict[str, Any], old: Entry, new: Entry) -> None:
        if changes := apply_changed_settings(group, old, new):
            warn(f"{self.name} has changed: {', '.join(changes)}")


class ScalerPart(Part):
    is_kept_equal = True  # it follows the gradients, once they are averaged


class SchedulerPart(Part):
    """Saves and restores a scheduler, whose base rates follow a change to the optimizer's."""

    is_kept_equal = True

    def __init__(self, name: str, target: torch.optim.lr_scheduler.LRScheduler) -> None:
        super().__init__(name, target)
        self._base_rates = base_rates(target.state_dict())

    def snapshot(self) -> Snapshot:
        return Snapshot(self.target.state_dict(), {"base_rates": self._base_rates})

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        state = read(self.name, checkpoint, entry)
        if entry.get("base_rates", self._base_rates) != self._base_rates:
            state = with_rates(state, self._base_rates)
        self.target.load_state_dict(state)


def moments(name: str, optimizer: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """An optimizer's own tensors, by name. One that overflows stops its weights from learning."""
    for index, state in enumerate(optimizer.state.values()):
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                yield f"the state of {name} ({key} of parameter {index})", value


def base_rates(schedule: Any) -> dict[str, float]:
    """The base learning rates in a scheduler's state, by their dotted keys."""
    return {dotted(key): float(leaf) for key, leaf in leaves(schedule) if "base_lrs" in key}


def with_rates(schedule: Any, rates: Mapping[str, float]) -> Any:
    return mapped(schedule, lambda key, leaf: rates.get(dotted(key), leaf))


def apply_changed_settings(group: dict[str, Any], old: Entry, new: Entry) -> list[str]:
    """Put the settings that differ from `old` into a restored parameter group, and list them."""
    changed = {key: value for key, value in new.items() if old.get(key, value) != value}
    for key, value in changed.items():
        if key != "lr":
            group[key] = tuple(value) if isinstance(value, list) else value
    # Scaled and not set, so that a schedule keeps its place.
    base = "initial_lr" if "initial_lr" in new else "lr"
    if base in changed:
        group["lr"] = group["lr"] / old[base] * new[base] if old[base] else new[base]
    return [f"{key} {old[key]} -> {value}" for key, value in changed.items()]


def _settings(group: dict[str, Any]) -> Entry:
    """A parameter group's numbers, as JSON values."""
    settings: Entry = {}
    for key, value in group.items():
        if isinstance(value, int | float):
            settings[key] = value
        elif isinstance(value, tuple) and all(isinstance(item, int | float) for item in value):
            settings[key] = list(value)
    return settings
