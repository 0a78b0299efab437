"""Saves and loads the files of an ordinary Trainer checkpoint, for `checkpointer`.

Those files hold only rank 0's model and optimizer. So this module also finds the tensors in which
another rank differs, and verifies every rank's tensors after a restore.
"""

import dataclasses
import functools
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel, Trainer
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.utils import SAFE_WEIGHTS_NAME

from relight.integrations import restores
from relight.integrations.restores import MODEL
from relight.integrations.transformers import callbacks, internals, output_dir, weights
from relight.training.folders import gathered, save_folders
from relight.training.session import Writer, current
from relight.training.state import formats
from relight.training.state.checks import loadable
from relight.training.state.fingerprints import hashing_once
from relight.training.state.parts import wrappers

ASIDE = "relight-saving"
"""The temporary folder in `output_dir` for a save that cannot be written directly from memory."""


class TrainerFiles:
    """Writes the files from memory, unless only the Trainer or the model knows how to save them."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._from_memory = _can_save_from_memory(trainer)
        self._is_rank_0 = trainer.args.process_index == 0
        self._constant = _constant_files(trainer) if self._from_memory and self._is_rank_0 else {}

    def save(self, added: dict[str, Writer], metrics: dict[str, Any], *, has_folder: bool) -> None:
        """Save a checkpoint that includes the `added` files. Every rank calls this.

        `has_folder` says that the Trainer has also saved this step to `output_dir`.
        """
        trainer, step = self._trainer, self._trainer.state.global_step
        others = output_dir.other_files(trainer) if has_folder else {}
        if self._is_rank_0:
            names = [field.name for field in dataclasses.fields(trainer.state)]
            state = {name: getattr(trainer.state, name) for name in names}
            state["stateful_callbacks"] = callbacks.exported(trainer)
            added = added | {TRAINER_STATE_NAME: formats.json_writer(state)}
        if self._from_memory:
            current().save(others | self._in_memory() | added, step, metrics, sharded=True)
            return
        aside = output_dir.path(trainer) / ASIDE
        shutil.rmtree(aside, ignore_errors=True)  # a kill may have left it
        gathered(None)
        internals.save_aside(trainer, aside)
        folder = aside / output_dir.name(step)
        others = {name: writer for name, writer in others.items() if not (folder / name).exists()}
        save_folders(folder, step=step, metrics=metrics, remove=True, more=others | added)
        shutil.rmtree(aside, ignore_errors=True)

    def prove_readable(self) -> None:
        """End the attempt unless `load_optimizer` could read a save. Only rank 0 calls this."""
        trainer = self._trainer
        if self._from_memory:
            loadable.prove_readable(_states(trainer))
        elif _is_replicated(trainer) and not internals.overrides(trainer, internals.SAVE_OPTIMIZER):
            loadable.prove_readable(
                _states(trainer),
                "The Trainer writes this file itself, so keep only tensors, arrays, numbers and "
                "texts there, in plain dicts, lists and tuples.",
                lambda _, state: functools.partial(torch.save, state),
            )

    def replica(self) -> dict[str, Any]:
        """Return this rank's checksums, and what differs from rank 0. Every rank calls this."""
        trainer: Any = self._trainer
        if not _is_replicated(trainer):
            return {}
        # A model that saves itself may leave out what is not trained, as PEFT's do.
        trained = {key: each for key, each in _weights(trainer.model).items() if each.requires_grad}
        tensors = trainer.model.state_dict() if self._from_memory else trained
        live = restores.checksums_of(tensors, [trainer.optimizer])
        from_rank_0 = gathered(live)[0]
        own = (key for key, value in live[MODEL].items() if value != from_rank_0[MODEL].get(key))
        has_own_optimizer = any(live[name] != from_rank_0[name] for name in live.keys() - {MODEL})
        return {
            "checksums": live,
            "tensors": {key: tensors[key].detach() for key in own},
            "optimizer": trainer.optimizer.state_dict() if has_own_optimizer else None,
        }

    def _in_memory(self) -> dict[str, Writer]:
        trainer: Any = self._trainer
        rank = f"_{trainer.args.process_index}" if trainer.args.world_size > 1 else ""
        generators = _generators(trainer.args.world_size)
        files: dict[str, Writer] = {
            f"rng_state{rank}.pth": functools.partial(torch.save, generators)
        }
        if not self._is_rank_0:
            return files
        files |= {name: formats.writer(name, state) for name, state in _states(trainer).items()}
        return files | self._constant | {SAFE_WEIGHTS_NAME: weights.writer(trainer.model)}


def load_optimizer(trainer: Any, folder: Path) -> None:
    """Load the optimizer and scheduler, even with NumPy values, which the Trainer refuses."""
    trainer.optimizer.load_state_dict(formats.load(folder / OPTIMIZER_NAME))
    trainer.lr_scheduler.load_state_dict(formats.load(folder / SCHEDULER_NAME))


def restore_replica(trainer: Any, saved: dict[str, Any]) -> None:
    """Overwrite rank 0's tensors with this rank's own, and verify the result by its checksums."""
    if not (saved and _is_replicated(trainer)):
        return
    state = trainer.model.state_dict() | _weights(trainer.model)
    tensors = {key: each for key, each in state.items() if key in saved["checksums"][MODEL]}
    for key in saved["tensors"].keys() & tensors.keys():
        tensors[key].detach().copy_(saved["tensors"][key])
    if saved["optimizer"]:
        trainer.optimizer.load_state_dict(saved["optimizer"])
    with hashing_once():
        live = restores.checksums_of(tensors, [trainer.optimizer])
    is_hooked = internals.overrides(trainer, internals.LOAD_MODEL)
    optimizers = [wrappers.unprepared(trainer.optimizer)]
    restores.verify(saved["checksums"], live, trainer.model, optimizers, is_hooked)


def _weights(model: Any) -> dict[str, Any]:
    """Return the parameters, by names that are the same whether or not the model is compiled."""
    return {wrappers.plain_key(key): each for key, each in model.named_parameters()}


def _states(trainer: Any) -> dict[str, Any]:
    objects = {
        OPTIMIZER_NAME: trainer.optimizer,
        SCHEDULER_NAME: trainer.lr_scheduler,
        SCALER_NAME: trainer.accelerator.scaler,
    }
    return {name: target.state_dict() for name, target in objects.items() if target is not None}


def _is_replicated(trainer: Any) -> bool:
    """Return whether each rank holds the whole model and optimizer, and so loads rank 0's."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return False
    modules = trainer.model_wrapped.modules()
    is_ddp = any(isinstance(each, DistributedDataParallel) for each in modules)
    return is_ddp or trainer.args.world_size == 1


def _can_save_from_memory(trainer: Any) -> bool:
    """Return whether the Trainer and model save in the standard way, which relight can copy."""
    model = trainer.model
    save_pretrained = getattr(type(model), "save_pretrained", PreTrainedModel.save_pretrained)
    return not (
        trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or internals.overrides(trainer, *internals.SAVING_METHODS)
        or save_pretrained is not PreTrainedModel.save_pretrained  # PEFT's models among them
        or internals.has_adapters(model)
        or getattr(model, "hf_quantizer", None)
        or wrappers.unwrapped(model) is not model
    ) and weights.can_stream(model)


def _constant_files(trainer: Trainer) -> dict[str, Writer]:
    """Serialize the files that training never changes, only once: a tokenizer can take a second."""

    def writer(content: bytes) -> Writer:
        return lambda stream: stream.write(content)

    with tempfile.TemporaryDirectory() as folder:
        internals.save_without_weights(trainer, Path(folder))
        return {
            file.relative_to(folder).as_posix(): writer(file.read_bytes())
            for file in sorted(Path(folder).rglob("*"))
            if file.is_file()
        }


def _generators(world_size: int) -> dict[str, Any]:
    """Return the random generators' states in the Trainer's format.

    They are used by a resume without relight, or with another number of workers.
    """
    states = {
        "python": random.getstate(),
        "numpy": numpy.random.get_state(),
        "cpu": torch.get_rng_state(),
    }
    if torch.cuda.is_available():
        cuda = torch.cuda.get_rng_state_all if world_size > 1 else torch.cuda.get_rng_state
        states["cuda"] = cuda()
    return states
