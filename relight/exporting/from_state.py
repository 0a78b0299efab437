"""Reads the objects of a checkpoint that `State` saved, and joins what the ranks hold of each.

Sharded tensors are put together from their pieces, and pipeline stages from their ranks' files.
"""

from functools import partial
from typing import Any

import numpy
import torch

from relight.exporting.objects import Contents, Files, Lazy, StoredObject
from relight.training.state import formats, shards
from relight.training.state.fingerprints import fingerprint
from relight.training.state.manifest import Manifest
from relight.training.state.parts.part import Entry
from relight.training.state.trees import Key, dotted, leaves, mapped

ADDED = "variable."
"""The prefix of a model or an optimizer that `State` took from the loop's variables."""
WRAPPER = "_checkpoint_wrapped_module."
"""What activation checkpointing adds to a parameter's name, and not to its key in a state dict."""


def contents(files: Files) -> Contents:
    copies: dict[str, dict[int, Entry]] = {}
    for rank in range(Manifest(files.checkpoint, 0).world_size or 1):
        for name, entry in Manifest(files.checkpoint, rank).entries.items():
            if name.removeprefix(ADDED).isidentifier() and "file" in entry:
                copies.setdefault(name, {})[rank] = entry
    # A name that was given to `State` comes last, and so wins over a variable's.
    names = {name.removeprefix(ADDED): name for name in sorted(copies, key=str.isidentifier)}
    readers = {shown: partial(_read, files, name, copies[name]) for shown, name in names.items()}
    models = [shown for shown, name in names.items() if _is_module(copies[name], shown)]
    return Contents(readers, models)


def _is_module(entries: dict[int, Entry], name: str) -> bool:
    # Format 1 has no "modes", and so only the name tells.
    return name == "model" or any("modes" in entry for entry in entries.values())


def _read(files: Files, name: str, entries: dict[int, Entry]) -> StoredObject:
    states: dict[int, Any] = {}
    notes: dict[str, Any] = {}
    seen = set()
    for rank, entry in entries.items():
        _merge(notes, entry.get("pretrained", {}))
        if entry["file"] not in seen:
            seen.add(entry["file"])
            states[rank] = _with_names(_state(files, name, entry["file"]), entry)
    state, by_rank = states.pop(min(states)), {}
    for rank, theirs in states.items():
        if isinstance(state, dict) and any(isinstance(leaf, Lazy) for _, leaf in leaves(theirs)):
            _merge_groups(state, theirs)
            theirs = _merge(state, theirs)
        if theirs:
            by_rank[rank] = theirs
    return StoredObject(state, by_rank, notes)


def _state(files: Files, name: str, file: str) -> Any:
    def whole(key: Key, outline: torch.Tensor) -> Any:
        joined = shards.join(name, {dotted(key): outline}, files.checkpoint, lambda _: None)
        return joined[dotted(key)]

    def change(key: Key, leaf: Any) -> Any:
        if file.endswith(".pkl") and isinstance(leaf, numpy.ndarray) and leaf.dtype.kind in "biuf":
            return torch.tensor(leaf)
        is_sharded = torch.is_tensor(leaf) and leaf.is_meta
        return files.lazy(leaf, partial(whole, key, leaf)) if is_sharded else leaf

    saved = formats.load_from(files.checkpoint, file, as_views=True)
    return files.with_lazy_tensors(mapped(saved, change))


def _with_names(state: Any, entry: Entry) -> Any:
    """Key an optimizer's state by its parameters' names, as torch's `get_state_dict` does."""
    groups = [*entry.get("names", ()), *entry.get("added_groups", ())]
    full = [(name or "").replace(WRAPPER, "") for group in groups for name in group]
    if "names" not in entry or not all(full) or not isinstance(state, dict):
        return state
    # Each name begins with that of its module, which is left out if there is only one.
    modules, _, inner = zip(
        *(name.removeprefix(ADDED).partition(".") for name in full), strict=True
    )
    indices = [index for group in state["param_groups"] for index in group["params"]]
    names = dict(zip(indices, inner if len(set(modules)) == 1 else full, strict=True))
    return state | {
        "state": {names.get(index, index): each for index, each in state["state"].items()},
        "param_groups": [
            group | {"params": [names[index] for index in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def _merge_groups(ours: dict[Any, Any], theirs: dict[Any, Any]) -> None:
    """Have the parameter groups of two stages' optimizers each list both stages' parameters."""
    groups = zip(ours.get("param_groups", ()), theirs.get("param_groups", ()), strict=False)
    for own, other in groups:
        own["params"] = other["params"] = list(dict.fromkeys([*own["params"], *other["params"]]))


def _merge(ours: dict[Any, Any], theirs: dict[Any, Any]) -> dict[Any, Any]:
    """Add to `ours` what only `theirs` has. Return their items for which we have other values."""
    differing = {}
    for key, value in theirs.items():
        own = ours.setdefault(key, value)
        if isinstance(own, dict) and isinstance(value, dict):
            if own is not value and (inner := _merge(own, value)):
                differing[key] = inner
        elif own is not value and _hash(own) != _hash(value):
            differing[key] = value
    return differing


def _hash(state: Any) -> int:
    def hashed(_: Key, leaf: Any) -> Any:
        return fingerprint(leaf.load()) if isinstance(leaf, Lazy) else leaf

    return fingerprint(mapped(state, hashed))
