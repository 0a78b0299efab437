"""What modules, optimizers and schedulers need beyond `state_dict` and `load_state_dict`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from relight.training import torch_internals
from relight.training.session import Checkpoint, NotRescued, rank_file, warn
from relight.training.state import formats, shards
from relight.training.state.parts import wrappers
from relight.training.state.parts.modes import Modes
from relight.training.state.parts.part import Entry, Part, Snapshot, read
from relight.training.state.trees import Key, dotted, leaves, mapped

ADD_EARLY = "build them before State, in a module that it is given"


class TorchObjects:
    """The objects of one `State`, for what a part must know of the others."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._modules = {k: v for k, v in objects.items() if isinstance(v, torch.nn.Module)}
        in_ddp = map(wrappers.replicated_parameters, self._modules.values())
        self._replicated = {id(parameter) for parameters in in_ddp for parameter in parameters}

    def part(self, name: str, target: Any) -> Part:
        match target := wrappers.unprepared(target):
            case torch.nn.Module():
                return ModulePart(name, target, self)
            case torch.optim.Optimizer():
                return OptimizerPart(name, target, self)
            case torch.optim.lr_scheduler.LRScheduler():
                return SchedulerPart(name, target)
            case torch.amp.GradScaler():
                return ScalerPart(name, target)
        return TensorPart(name, target)

    def are_replicated(self, parameters: Iterable[torch.Tensor]) -> bool:
        return all(id(parameter) in self._replicated for parameter in parameters)

    def named_parameters(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{wrappers.plain_key(key)}": parameter
            for name, module in self._modules.items()
            for key, parameter in wrappers.unwrapped(module).named_parameters()
        }


class TensorPart(Part):
    """An object whose state may hold sharded tensors."""

    is_copied_on_load = False

    def snapshot(self) -> Snapshot:
        whole, pieces = shards.split(self.name, self._state(), self.context.rank)
        return Snapshot(whole, shards=pieces)

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        if (file := entry.get("file")) is None:
            self._load(None)
            return
        whole = formats.load_from(checkpoint, file, as_views=self.is_copied_on_load)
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
    is_copied_on_load = is_large = has_buffers = is_kept_equal = True

    def __init__(self, name: str, target: torch.nn.Module, objects: TorchObjects) -> None:
        super().__init__(name, wrappers.unwrapped(target))
        wrappers.settle_buckets(target)
        self._shares_buffers = wrappers.shares_buffers(target)
        self._parameters: list[torch.Tensor] = list(self.target.parameters())
        self._is_replicated = bool(self._parameters) and objects.are_replicated(self._parameters)
        self._modes = Modes(self.target)

    def snapshot(self) -> Snapshot:
        saved = super().snapshot()
        return replace(
            saved,
            entry={"modes": self._modes.changed},
            buffers=self._buffers(saved.state),
            is_replicated=self._is_replicated,
        )

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        super().restore(checkpoint, entry)
        file = rank_file(self.context.rank, self.file)
        if file in checkpoint.files and file != entry["file"]:
            saved = formats.load_from(checkpoint, file, as_views=True)
            for key, buffer in self._buffers(self._state()).items():
                buffer.copy_(saved[key])
        self._modes.changed = entry.get("modes", {})

    def end_set_up(self) -> None:
        self._modes.end_set_up()

    def end_step(self) -> None:
        self._modes.note_changes()  # not at a save after the loop, where `eval()` is no training

    def resume(self) -> None:
        self._modes.restore()
        if self._modes.changed.get(".training") is False:
            warn(
                f"{self.name} goes on in eval(), as it was when it was saved. If each step does "
                "not call train(), call it after evaluating."
            )

    def survives_resize(self, entry: Entry) -> bool:
        has_own_buffers = entry.get("buffers_by_rank") and not self._shares_buffers
        return super().survives_resize(entry) and not has_own_buffers

    def at_boundary(self) -> Any:
        buffers = {key: getattr(*place) for key, place in self._buffer_places.items()}
        return buffers, self._modes.changed

    def large_tensors(self) -> list[Any]:
        return self._parameters

    def rescued(self, at_boundary: Any) -> Snapshot:
        (buffers, modes), state = at_boundary, self._state()
        if list(map(id, self.target.parameters())) != list(map(id, self._parameters)) or (
            self._buffers(state).keys() != buffers.keys()
        ):
            raise NotRescued(f"training has given {self.name} new parameters or buffers")
        state.update(buffers)
        return Snapshot(state, {"modes": modes}, buffers, is_replicated=self._is_replicated)

    def takes_buffers(self, rank: int) -> bool:
        return self._shares_buffers and rank > 0

    @cached_property
    def _buffer_places(self) -> dict[str, tuple[torch.nn.Module, str]]:
        """Where each saved buffer is an attribute. A forward pass may put a new tensor there."""
        if any(map(shards.is_sharded, self._parameters)):
            raise NotRescued(f"{self.name} is sharded")
        state, places = self._state(), {}
        for path, module in self.target.named_modules(remove_duplicate=False):
            for name, _ in module.named_buffers(recurse=False, remove_duplicate=False):
                if (key := wrappers.plain_key(f"{path}.{name}".lstrip("."))) in state:
                    places[key] = module, name
        named = self.target.named_parameters(remove_duplicate=False)
        if other := state.keys() - places.keys() - {wrappers.plain_key(key) for key, _ in named}:
            raise NotRescued(f"{self.name} has {min(other)}, which is no parameter or buffer")
        return places

    def parameters(self) -> list[torch.Tensor]:
        return self._parameters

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

    def _buffers(self, state: dict[str, Any]) -> dict[str, torch.Tensor]:
        names = {
            wrappers.plain_key(key) for key, _ in self.target.named_buffers(remove_duplicate=False)
        }
        return {
            key: value
            for key, value in state.items()
            if key in names and type(value) is torch.Tensor and not value.is_meta
        }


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
