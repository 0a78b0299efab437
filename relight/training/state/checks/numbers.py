"""Runs the checks of a save on a model and an optimizer whose files a framework writes itself."""

from typing import Any

import torch

from relight.training.session import current
from relight.training.state.checks import divergence
from relight.training.state.checks.replicas import Replicas
from relight.training.state.parts import wrappers
from relight.training.state.parts.optimizers import moments


class NumberChecks:
    """Every rank makes one, from the model as it is wrapped for training."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        self._model, self._optimizer = model, wrappers.unprepared(optimizer)
        self.replicas = Replicas({"model": model, "optimizer": self._optimizer})
        self._last_saved = restored.step if (restored := current().restore()) else 0

    def before_save(self, step: int) -> None:
        """Raise on every rank if the replicas differ, or if any rank's tensors are not finite."""
        self.replicas.compare(current().gather(self.replicas.digest()), step)
        tensors: list[tuple[str, Any]] = [*self._model.named_parameters()]
        if isinstance(self._optimizer, torch.optim.Optimizer):
            tensors += moments("optimizer", self._optimizer)
        divergence.start_check(tensors, step, self._last_saved, is_writer=True)()
        self._last_saved = step
