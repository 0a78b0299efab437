"""Keeps what the weights file leaves out: DDP's buckets, a rank's own buffers and frozen layers."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from relight.training.calls import context, restore
from relight.training.session import not_exact, warn
from relight.training.state.parts import wrappers


class ModelExtras:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._at_start = self._trainable()

    def settle_buckets(self) -> None:
        """Fix the layout of DDP's buckets. Every rank calls this, once the model is wrapped."""
        wrappers.settle_buckets(self._trainer.model_wrapped)
        is_static = any(ddp.static_graph for ddp in self._replicas())
        if is_static and context().world_size > 2:
            say = not_exact if restore() else warn
            say(
                "with ddp_static_graph at three or more workers, the model resumes "
                "within rounding and not bit for bit."
            )

    def state_dict(self) -> dict[str, Any]:
        # Only flags that training has changed are saved, so that an edit of the code takes effect.
        flags = self._trainable().items()
        changed = {key: flag for key, flag in flags if flag != self._at_start.get(key, flag)}
        return {"requires_grad": changed, "buffers": self._own_buffers()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, parameter in self._trainer.model.named_parameters():
            parameter.requires_grad = state["requires_grad"].get(key, parameter.requires_grad)
        for key, buffer in self._own_buffers().items():
            buffer.copy_(state["buffers"].get(key, buffer))

    def _trainable(self) -> dict[str, bool]:
        parameters = self._trainer.model.named_parameters()
        return {key: parameter.requires_grad for key, parameter in parameters}

    def _own_buffers(self) -> dict[str, torch.Tensor]:
        """Return the buffers that may differ from rank 0's, because DDP does not broadcast them."""
        model = self._trainer.model
        if context().rank == 0 or all(ddp.broadcast_buffers for ddp in self._replicas()):
            return {}
        saved = model.state_dict().keys()
        return {key: buffer for key, buffer in model.named_buffers() if key in saved}

    def _replicas(self) -> list[DistributedDataParallel]:
        modules = self._trainer.model_wrapped.modules()
        return [module for module in modules if isinstance(module, DistributedDataParallel)]
