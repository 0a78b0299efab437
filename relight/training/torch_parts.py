"""What modules, optimizers and schedulers need beyond `state_dict` and `load_state_dict`."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from relight.training import formats, shards, wrappers
from relight.training.modes import Modes
from relight.training.parts import Entry, Part, read
from relight.training.session import Checkpoint, Writer
from relight.training.trees import Key, dotted, leaves, mapped


class TensorPart(Part):
    """An object whose state may hold sharded tensors."""

    is_copied_on_load = False

    def snapshot(self) -> tuple[Entry, dict[str, Writer]]:
        whole, own_files = shards.split(self.name, self._state(), self.context.rank)
        return {"file": self.file}, self._on_rank_0(whole) | own_files

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        file = entry["file"]
        whole = formats.load(checkpoint.fetch([file]) / file, mmap=self.is_copied_on_load)
        self._load(shards.join(self.name, whole, checkpoint, self._layouts(whole)))

    def _state(self) -> Any:
        return self.target.state_dict()

    def _load(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def _layouts(self, saved: Any) -> Callable[[Key], Any]:
        """Finds the live tensor that shows how the one at a key should be sharded."""
        # Asked only if need be, since an object that was never fitted may have no state to give.
        was_sharded = any(getattr(leaf, "is_meta", False) for _, leaf in leaves(saved))
        return dict(leaves(self._state() if was_sharded else {})).get


class ModulePart(TensorPart):
    is_copied_on_load = is_large = True

    def __init__(self, name: str, target: torch.nn.Module) -> None:
        super().__init__(name, wrappers.unwrapped(target))
        wrappers.settle_buckets(target)
        self._has_own_buffers = self.context.rank > 0 and not wrappers.shares_buffers(target)
        self._buffers_file = f"ranks/{self.context.rank}/{self.file}"
        self._modes = Modes(self.target)

    def snapshot(self) -> tuple[Entry, dict[str, Writer]]:
        entry, files = super().snapshot()
        if self._has_own_buffers and (buffers := self._buffers()):
            files[self._buffers_file] = formats.writer(self._buffers_file, buffers)
        return entry | {"modes": self._modes.changed}, files

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        super().restore(checkpoint, entry)
        if (file := self._buffers_file) in checkpoint.files:
            saved = formats.load(checkpoint.fetch([file]) / file, mmap=True)
            for key, buffer in self._buffers().items():
                buffer.copy_(saved[key])
        self._modes.changed = entry.get("modes", {})

    def end_set_up(self) -> None:
        self._modes.end_set_up()

    def note_modes(self) -> None:
        self._modes.note_changes()

    def restore_modes(self) -> None:
        self._modes.restore()
        if self._modes.changed.get(".training") is False and self.context.rank == 0:
            logging.getLogger("relight").warning(
                "relight: %s goes on in eval(), as it was when it was saved. If each step does "
                "not call train(), call it after evaluating.",
                self.name,
            )

    def weights(self) -> Iterator[tuple[str, Any]]:
        for key, parameter in self.target.named_parameters():
            yield f"{self.name}.{wrappers.plain_key(key)}", parameter

    def _state(self) -> Any:
        return wrappers.renamed(self.target.state_dict(), wrappers.plain_key)

    def _load(self, state: Any) -> None:
        live = {wrappers.plain_key(key): key for key in self.target.state_dict()}
        self.target.load_state_dict(wrappers.renamed(state, lambda key: live.get(key, key)))

    def _layouts(self, saved: Any) -> Callable[[Key], Any]:
        return dict(leaves(self._state())).get

    def _buffers(self) -> dict[str, torch.Tensor]:
        names = {wrappers.plain_key(key) for key, _ in self.target.named_buffers()}
        state = self._state().items()
        return {key: value for key, value in state if key in names and type(value) is torch.Tensor}


class OptimizerPart(TensorPart):
    """A checkpoint's learning rate would silently undo `resume --set`, so changed settings win."""

    is_large = True

    def __init__(self, name: str, target: torch.optim.Optimizer) -> None:
        super().__init__(name, target)
        self._settings = [_settings(group) for group in target.param_groups]

    def snapshot(self) -> tuple[Entry, dict[str, Writer]]:
        entry, files = super().snapshot()
        return entry | {"settings": self._settings}, files

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        expected = set(self.target.defaults)
        self.target.state.clear()  # or loading for a second time would hold two copies
        super().restore(checkpoint, entry)
        groups = self.target.param_groups
        if missing := sorted(expected - groups[0].keys()):
            raise ValueError(f"it is of another kind of optimizer, with no {', '.join(missing)}")
        for group, old, new in zip(groups, entry["settings"], self._settings, strict=False):
            self._apply_changes(group, old, new)

    def weights(self) -> Iterator[tuple[str, Any]]:
        for index, parameter in enumerate(self._parameters()):
            yield f"parameter {index} of {self.name}", parameter

    def _layouts(self, saved: Any) -> Callable[[Key], Any]:
        # A fresh optimizer has no state yet, and a step to make some would count as a step.
        by_index = dict(enumerate(self._parameters()))
        return lambda key: by_index.get(key[1]) if key[0] == "state" else None

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    def _apply_changes(self, group: dict[str, Any], old: Entry, new: Entry) -> None:
        changed = {key: value for key, value in new.items() if old.get(key, value) != value}
        if changed and self.context.rank == 0:
            changes = ", ".join(f"{key} {old[key]} -> {value}" for key, value in changed.items())
            logging.getLogger("relight").warning("relight: %s has changed: %s", self.name, changes)
        for key, value in changed.items():
            if key != "lr":
                group[key] = tuple(value) if isinstance(value, list) else value
        # Scaled and not set, so that a schedule keeps its place.
        base = "initial_lr" if "initial_lr" in new else "lr"
        if base in changed:
            group["lr"] = group["lr"] / old[base] * new[base] if old[base] else new[base]


class SchedulerPart(Part):
    """A scheduler copies the optimizer's rates when it is built, so it must follow a change."""

    def __init__(self, name: str, target: torch.optim.lr_scheduler.LRScheduler) -> None:
        super().__init__(name, target)
        state = leaves(target.state_dict())
        self._base_rates = {dotted(key): float(leaf) for key, leaf in state if "base_lrs" in key}

    def snapshot(self) -> tuple[Entry, dict[str, Writer]]:
        entry, files = super().snapshot()
        return entry | {"base_rates": self._base_rates}, files

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        state = read(self.name, checkpoint, entry)
        if entry["base_rates"] != self._base_rates:
            state = mapped(state, lambda key, leaf: self._base_rates.get(dotted(key), leaf))
        self.target.load_state_dict(state)


def torch_part(name: str, target: Any) -> Part:
    match target:
        case torch.nn.Module():
            return ModulePart(name, target)
        case torch.optim.Optimizer():
            return OptimizerPart(name, target)
        case torch.optim.lr_scheduler.LRScheduler():
            return SchedulerPart(name, target)
    return TensorPart(name, target)


def _settings(group: dict[str, Any]) -> Entry:
    """A parameter group's numbers, as JSON values."""
    settings: Entry = {}
    for key, value in group.items():
        if isinstance(value, int | float):
            settings[key] = value
        elif isinstance(value, tuple) and all(isinstance(item, int | float) for item in value):
            settings[key] = list(value)
    return settings
