"""Finds the entries of Lightning's checkpoint that differ between this rank and rank 0.

Lightning's file holds only rank 0's state. `checkpoints` stores these entries in the rank's own
file, and puts them over rank 0's at a resume.
"""

import functools
import operator
from typing import Any

import lightning.pytorch as pl

from relight.integrations.lightning import files
from relight.integrations.lightning.inexact import digest
from relight.integrations.restores import MODEL, Checksums
from relight.training.folders import gathered
from relight.training.state.trees import Key

WEIGHTS = ("state_dict", files.LIVE)


def own_entries(trainer: pl.Trainer, state: dict[str, Any], live: Checksums) -> dict[Key, Any]:
    """Return the entries of `state` that differ from rank 0's. Every rank calls this."""
    if trainer.world_size == 1:
        return {}
    digests = {key: digest(_at(state, key)) for key in _small_entries(trainer, state, live)}
    # Replicas drift apart if a scheduler monitors a metric that the ranks do not share.
    weights = [live[MODEL].get(key) for key, _ in trainer.lightning_module.named_parameters()]
    digests |= {(key,): digest(weights) for key in WEIGHTS if key in state}
    digests[("optimizer_states",)] = digest(live | {MODEL: weights})
    from_rank_0 = gathered(digests)[0]
    return {key: _at(state, key) for key in digests if digests[key] != from_rank_0.get(key)}


def put_entries(state: dict[str, Any], entries: dict[Key, Any]) -> None:
    for key, value in entries.items():
        _at(state, key[:-1])[key[-1]] = value


def _small_entries(trainer: pl.Trainer, state: dict[str, Any], live: Checksums) -> list[Key]:
    """Return the keys that are compared one by one: not those of parameters or their moments."""
    left_out = [*WEIGHTS, *files.HYPERPARAMETERS, "optimizer_states", "callbacks", "loops"]
    left_out += ["current_model_state"]  # where `WeightAveraging` keeps the live weights
    parameters = dict(trainer.lightning_module.named_parameters(remove_duplicate=False))
    others = live[MODEL].keys() - parameters.keys()
    optimizers = enumerate(state["optimizer_states"])
    return [
        *((key,) for key in state if key not in left_out),
        *(("callbacks", key) for key in state["callbacks"]),
        *((at, key) for at in WEIGHTS for key in state.get(at, ()) if key in others),
        *(("optimizer_states", index, "param_groups") for index, each in optimizers if each),
    ]


def _at(state: Any, key: Key) -> Any:
    return functools.reduce(operator.getitem, key, state)
