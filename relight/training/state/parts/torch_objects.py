"""Chooses the kind of part for each torch object."""

from typing import Any

import torch

from relight.training.state.parts import wrappers
from relight.training.state.parts.modules import ModulePart
from relight.training.state.parts.neighbours import Neighbours
from relight.training.state.parts.optimizers import (
    HolderPart,
    OptimizerPart,
    ScalerPart,
    SchedulerPart,
)
from relight.training.state.parts.part import Part


class TorchObjects(Neighbours):
    def part(self, name: str, target: Any) -> Part:
        match target := wrappers.unprepared(target):
            case torch.nn.Module():
                return ModulePart(name, target)
            case torch.optim.Optimizer():
                return OptimizerPart(name, target, self)
            case torch.optim.lr_scheduler.LRScheduler():
                return SchedulerPart(name, target, self)
            case torch.amp.GradScaler():
                return ScalerPart(name, target)
        return HolderPart(name, target, self)
