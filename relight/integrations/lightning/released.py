"""Reads a checkpoint from before the engine: Lightning's file, and a `resume.pt` for each rank."""

import copy
import pickle
from typing import Any

import torch
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from relight.errors import CheckpointMismatch
from relight.integrations.lightning import internals
from relight.integrations.lightning.extras import ALLOW
from relight.integrations.lightning.kept_models import FILE
from relight.training import generators, session
from relight.training.state import formats
from relight.training.state.delegated import Delegated


def has_loop_state(checkpoint: session.Checkpoint) -> bool:
    return session.rank_file(0, "resume.pt") in checkpoint.files


class Checkpoint:
    def __init__(self, trainer: Any, stored: session.Checkpoint, may_unpickle: bool) -> None:
        self._trainer, self._folder, self._may_unpickle = trainer, stored.path, may_unpickle
        own = session.rank_file(session.current().context.rank, "resume.pt")
        self._is_new_rank = own not in stored.files
        self._own = self._load(session.rank_file(0, "resume.pt") if self._is_new_rank else own)
        session.not_exact(
            f"the checkpoint at step {stored.step} is from an earlier release, so this resume "
            "cannot be verified. Later ones can."
        )

    def read(self) -> Any:
        strategy = self._trainer.strategy
        if type(strategy.checkpoint_io) in (TorchCheckpointIO, AsyncCheckpointIO):
            return self._load(FILE)
        return strategy.load_checkpoint(self._folder / FILE, not self._may_unpickle)

    def loop_state(self) -> dict[str, Any]:
        progress, data = self._own["progress"], None
        if place := progress["data"]:
            counts = self.read()["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
            data = {name: place[name] for name in ("length", "world_size", "workers_draw")}
            data["generators"] = {"start": _states(place["start"]["generators"])}
            if progress["is_mid_epoch"] or progress["is_cut_short"]:
                data["batches"] = counts["ready"] - place["start"]["first_batch_idx"]
        stage = "validated" if progress["is_mid_epoch"] else "epoch"
        logged = progress["logged"]["connector"], progress["logged"]["results"]
        changed = {"stage": stage, "data": data and {"place": data}, "logged": logged}
        lacking: Any = {"val_generators": {}, "train_loaders_generators": {}}
        return {**progress, **changed, **lacking, "kept_models": self._own["kept_models"]}

    def note_settings(self) -> None:
        """Note the program's settings. Those that the user has changed win over the saved ones."""
        trainer = self._trainer
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        self._delegated = Delegated(trainer.lightning_module, trainer.optimizers, schedulers)

    def restore(self, connector: internals.Connector) -> None:
        """Restore what the engine would have, from the checkpoint that `connector` is loading."""
        trainer, module = self._trainer, self._trainer.lightning_module
        connector.restore_model()
        for each in trainer.callbacks:
            if isinstance(each, BaseFinetuning):  # this adds the parameter groups that it had added
                each.on_fit_start(trainer, module)
        connector.restore_optimizers_and_schedulers()
        self._delegated.note_load()
        self._delegated.load_state_dict(self._own["set_up"])
        for name, state in self._own["progress"]["logged"]["torchmetrics"].items():
            vars(module.get_submodule(name)).update(copy.deepcopy(state))

    def restore_generators(self) -> None:
        if not self._is_new_rank:
            generators.restore(self._own["progress"]["generators"])

    def _load(self, name: str) -> Any:
        if self._may_unpickle:
            return torch.load(self._folder / name, "cpu", weights_only=False)
        try:
            return formats.load(self._folder / name)
        except pickle.UnpicklingError as problem:
            raise CheckpointMismatch(f"{name} holds pickled code. To resume, {ALLOW}") from problem


def _states(saved: Any) -> generators.States:
    """Convert the states of the three global generators to the form that `Reader` keeps."""
    with generators.preserved():
        generators.restore({"python": saved[0], "numpy": saved[1], "torch": saved[2].tolist()})
        return generators.states_of(generators.global_ones())
