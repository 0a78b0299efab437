"""Makes sure that a resume continues with the weights that were being trained.

A hook may put other weights into the checkpoint, such as an average. Lightning also loads the model
before it sets the precision, builds DDP and calls `on_fit_start`, and each of these can change what
was loaded. `checkpoints` calls this module at each save and after each restore.
"""

import copy
from collections.abc import Collection
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.model_helpers import is_overridden

from relight.integrations import restores
from relight.integrations.lightning import files, ranks
from relight.integrations.restores import MODEL, Checksums
from relight.training.state import checksums
from relight.training.state.fingerprints import hashing_once, is_dense, place_of
from relight.training.state.trees import Key


def add_live(module: pl.LightningModule, state: dict[str, Any]) -> dict[str, Any]:
    """Add the model's tensors that `state` lacks, and return all that a resume restores."""
    exported, live = state["state_dict"], module.state_dict()
    for key, parameter in module.named_parameters(remove_duplicate=False):
        if key not in exported and not parameter.requires_grad:
            live.pop(key, None)  # a hook has left out a frozen layer, which the program rebuilds

    def is_exported(key: str) -> bool:
        return is_dense(exported.get(key)) and place_of(exported[key]) == place_of(live[key])

    # A tensor that the file also holds under another key is stored only once.
    if lacking := {key: live[key] for key in live if is_dense(live[key]) and not is_exported(key)}:
        state[files.LIVE] = lacking
    return live


def reload_and_verify(
    trainer: pl.Trainer, loaded: dict[str, Any], own_keys: Collection[Key], saved: Checksums
) -> None:
    """Reload the weights if they have changed since Lightning loaded them, and verify them.

    `own_keys` has the keys of the entries in which this rank differs from rank 0.
    """
    module = trainer.lightning_module
    if files.LIVE in loaded or any(key[0] in ranks.WEIGHTS for key in own_keys):
        _load(trainer, loaded)
    if not saved:
        return
    with hashing_once():
        live = restores.checksums_of(_state_with_only(saved[MODEL], module), trainer.optimizers)
    if changed := {key for key, value in saved[MODEL].items() if live[MODEL].get(key) != value}:
        _load(trainer, loaded)
        live[MODEL] |= checksums.of(_state_with_only(changed, module))
    restores.verify(saved, live, module, trainer.optimizers, _is_hooked(trainer))


def _load(trainer: pl.Trainer, loaded: dict[str, Any]) -> None:
    weights = copy.copy(loaded["state_dict"])  # keeps `_metadata`, with the modules' versions
    weights.update(loaded.get(files.LIVE, {}))
    trainer.strategy.load_model_state_dict({"state_dict": weights}, strict=False)


def _state_with_only(keys: Collection[str], module: pl.LightningModule) -> dict[str, Any]:
    """Return the module's state dict, without the dense tensors that are not in `keys`."""
    state = module.state_dict().items()
    return {key: value for key, value in state if key in keys or not is_dense(value)}


def _is_hooked(trainer: pl.Trainer) -> bool:
    """Return whether the program may have meant the model to differ from the saved one."""
    module = trainer.lightning_module
    holders = [(module, pl.LightningModule), *((each, pl.Callback) for each in trainer.callbacks)]  # type: ignore[attr-defined]
    return not module.strict_loading or any(
        is_overridden(hook, holder, base)
        for holder, base in holders
        for hook in ("on_save_checkpoint", "on_load_checkpoint")
    )
