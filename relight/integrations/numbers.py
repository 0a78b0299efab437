"""Checks a framework's model and optimizers before each save, in the same way as `State`.

The Lightning and Transformers integrations use it, so that they never save replicas that differ or
tensors that are not finite.
"""

from collections.abc import Sequence
from typing import Any

import torch

from relight.training import torch_internals
from relight.training.session import current
from relight.training.state.checks import divergence
from relight.training.state.checks.replicas import Replicas
from relight.training.state.parts import wrappers
from relight.training.state.parts.optimizers import moments
from relight.training.state.shards import local


class NumberChecks:
    """The checks for one model. Every rank creates one, from the model as wrapped for training."""

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
        self._model = model
        self._optimizers = {
            f"optimizer {index}" if index else "optimizer": optimizer
            for index, optimizer in enumerate(map(wrappers.unprepared, optimizers))
            if isinstance(optimizer, torch.optim.Optimizer)
        }
        self._replicas = Replicas({"model": model, **self._optimizers})
        for optimizer in filter(torch_internals.has_step_hooks, self._optimizers.values()):
            optimizer.register_step_pre_hook(lambda *_: self._replicas.note_update())
        self._last_saved = restored.step if (restored := current().restore()) else 0

    def end_step(self) -> None:
        self._replicas.end_step()

    def before_save(self, step: int) -> None:
        """Raise on every rank if the replicas differ, or if any rank's tensors are not finite."""
        named = wrappers.unwrapped(self._model).named_parameters()
        tensors: dict[str, Any] = {
            f"model.{key}": each for key, each in named if each.requires_grad
        }
        for name, optimizer in self._optimizers.items():
            tensors |= dict(moments(name, optimizer))
        pieces = {
            name: local(tensor)
            for name, tensor in tensors.items()
            if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta)
        }
        answers = current().gather((self._replicas.digest(), divergence.not_finite(pieces)))
        self._replicas.compare([digest for digest, _ in answers], step)
        divergence.refuse(
            next((names for _, names in answers if names), []), step, self._last_saved
        )
        self._last_saved = step
