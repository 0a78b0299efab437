"""Chooses the kind of part for each torch object, and tells a part about the others."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from relight.training.state.parts import wrappers
from relight.training.state.parts.modules import ModulePart
from relight.training.state.parts.optimizers import OptimizerPart, ScalerPart, SchedulerPart
from relight.training.state.parts.part import Part
from relight.training.state.parts.tensors import TensorPart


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
