"""Says which of a Trainer's objects the engine saves, and whose attributes it keeps."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer, TrainerState
from transformers.trainer_callback import ExportableState

from relight.integrations.transformers import internals
from relight.training.engine import Holder


def model(trainer: Trainer) -> Any:
    """Return the model within DDP, or without `DataParallel`, which would rename its weights."""
    wrapped = trainer.model_wrapped
    return trainer.model if isinstance(wrapped, torch.nn.DataParallel) else wrapped


def objects(trainer: Trainer) -> dict[str, Any]:
    """Return the objects by the names that give the Trainer's own files, such as `optimizer.pt`."""
    found = {
        "model": model(trainer),
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
    }
    return {name: each for name, each in found.items() if each is not None}


def holders(trainer: Trainer) -> dict[str, Holder]:
    """Return the Trainer and its callbacks, except those that only show or record progress."""
    callbacks = {
        name: Holder(each)
        for name, each in named_callbacks(trainer)
        if isinstance(each, ExportableState) or not internals.is_from_library(type(each))
    }
    return callbacks | {"trainer": Holder(trainer, internals.own_attributes(trainer))}


def holders_of_loop(trainer: Any) -> dict[str, Holder]:
    """Return the Trainer's own helpers, of which only the attributes that a user adds are kept."""
    machinery = {name: getattr(trainer, name) for name in ("accelerator", "callback_handler")}
    found = {f"trainer.{name}": Holder(each, vars(each)) for name, each in machinery.items()}
    for name in ("state", "control"):
        fields = dataclasses.fields(each := getattr(trainer, name))
        found[f"trainer.{name}"] = Holder(each, [field.name for field in fields])
    return found | {"trainer.args": Holder(trainer.args, internals.BOOKKEEPING_OF_ARGUMENTS)}


def named_callbacks(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """Yield each callback with its class name. The second of a class gets "Name 2", and so on."""
    seen = Counter[str]()
    for callback in trainer.callback_handler.callbacks:
        kind = type(callback).__name__
        seen[kind] += 1
        yield kind if seen[kind] == 1 else f"{kind} {seen[kind]}", callback


def callback_arguments(trainer: Trainer) -> dict[str, Any]:
    """Return the arguments that each `ExportableState` callback says it was built with."""
    exportable = (pair for pair in named_callbacks(trainer) if isinstance(pair[1], ExportableState))
    return {name: copy.deepcopy(each.state().get("args", {})) for name, each in exportable}


def exported_callbacks(trainer: Trainer) -> Any:
    """Return the callbacks' states in the form that `trainer_state.json` holds."""
    candidates: list[Any] = [*trainer.callback_handler.callbacks, trainer.control]
    stateful: Any = [each for each in candidates if isinstance(each, ExportableState)]
    return TrainerState(stateful_callbacks=stateful).stateful_callbacks


def unmap_weights(model: torch.nn.Module | None) -> None:
    """Copy the trained weights that `from_pretrained` has left in a mapped file into memory.

    torch cannot flag writes to a mapped tensor, so the engine would hash it at every step.
    """
    for weight in model.parameters() if model else ():
        if type(weight) is torch.nn.Parameter and weight.is_cpu and weight.requires_grad:
            storage = weight.untyped_storage()
            if not (storage.resizable() or storage.is_shared()):
                weight.data = weight.data.clone()
