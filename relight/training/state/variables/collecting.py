"""Decides which of the changed variables a checkpoint gets, and in which form."""

import io
import operator
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from relight.training import torch_internals
from relight.training.state import formats
from relight.training.state.fingerprints import fingerprint
from relight.training.state.parts.adapters import Adapter
from relight.training.state.trees import DICTS
from relight.training.state.variables import scopes, values
from relight.training.state.variables.tracker import Tracker
from relight.training.state.variables.values import SMALL_BYTES, UNBOUND
from relight.training.state.variables.variable import Change, Origin, Variable

MAX_REMADE_BYTES = 32 << 20
"""More than this from above the inner loop is data, which a resume makes again and only checks."""
WEIGHT = "<the live weight>"
"""Stands before a parameter's name, in place of a tensor that shares its memory."""

Saved = dict[str, dict[str, Any]]
"""By label, each variable's `value` with what `restoring` needs to know about it."""


@dataclass
class Collection:
    """A loop's variables at one moment."""

    small: Saved = field(default_factory=dict)
    large: Saved = field(default_factory=dict)
    temporaries: Saved = field(default_factory=dict)
    """What a step has bound and later code may read, such as the last loss."""
    lost: dict[str, str] = field(default_factory=dict)
    """The variables that training has changed and that cannot be stored, with their types."""


class _Form(NamedTuple):
    name: str
    value: Any = None
    size_bytes: float = 0
    has_text: bool = False


def collect(tracker: Tracker, *, keeps_temporaries: bool, is_strict: bool) -> Collection:
    """The changed variables. With `is_strict`, each is read whole to see that it can be stored."""
    found, forms = Collection(), dict[Variable, _Form]()
    first_with: dict[int, Variable] = {}
    unkept = set()
    for variable in tracker.changed:
        value = variable.value
        if not _is_wanted(variable, value, tracker, keeps_temporaries):
            continue
        is_shared = type(value) not in values.SCALARS and value is not UNBOUND
        twin = first_with.get(id(value), variable) if is_shared else variable
        form = _form(variable, value, tracker) if twin is variable else _same_as(twin)
        if form and form.has_text and values.holds_secret(variable.key, form.value):
            unkept.add(variable)
        elif form and not (is_strict and any(formats.unloadable(form.value))):
            if _is_worth_storing(variable, value, form):
                forms[variable], first_with[id(value)] = form, twin
        elif not _is_used_up(variable, value):
            unkept.add(variable)
            if _is_missed(variable, value):
                found.lost[variable.label] = type(value).__name__
    if is_strict and tracker.has_new_hooks():
        found.lost["a module's list of hooks"] = "function"
    room: float = SMALL_BYTES
    for variable, form in sorted(forms.items(), key=lambda item: item[1].size_bytes):
        if variable.guards_hook or any(each.is_made_once for each in unkept & {*variable.guards}):
            continue  # the resumed program must make the object again
        room -= form.size_bytes
        is_own = variable.origin is Origin.TRAINING and variable.scope.has_temporaries
        is_temporary = is_own and (variable.is_temporary or values.is_number(form.value))
        group = found.large if room < 0 else found.temporaries if is_temporary else found.small
        group[variable.label] = _entry(variable, form)
    return found


def _is_missed(variable: Variable, value: Any) -> bool:
    """Whether training may go another way without a variable that cannot be stored."""
    is_batch = variable.is_temporary and isinstance(value, Mapping) and type(value) not in DICTS
    is_bookkeeping = is_batch or _holds_weak_references(value)
    is_needed = variable.was_set_up or variable.is_made_once
    return is_needed and not (is_bookkeeping or scopes.does_io(value))


def _holds_weak_references(value: Any) -> bool:
    return type(value) is list and any(type(each) is weakref.ref for each in value)


def _is_wanted(variable: Variable, value: Any, tracker: Tracker, keeps_temporaries: bool) -> bool:
    if variable.origin is not Origin.TRAINING:
        # An object that deletes a private attribute, as a lazy module does, will do so again.
        if variable.is_clock or (value is UNBOUND and str(variable.key).startswith("_")):
            return False
        base = torch_internals.base_of(value)
        if variable.change is Change.IN_PLACE and (holder := tracker.holder_of(base)):
            return holder.change is not Change.IN_PLACE  # or the whole of it is restored
        is_remade = variable.origin is Origin.EPOCH and not variable.was_set_up
        if is_remade and variable.change is Change.NONE:
            is_alias = tracker.holder_of(value) not in (None, variable) or value in tracker.owned
            return not (is_alias or variable.inner or tracker.holder_of(base))
        return True
    is_dropped = variable.is_temporary and variable.scope.has_temporaries and not keeps_temporaries
    is_needed = not is_dropped or variable.is_made_once or values.is_number(value)
    return is_needed and value is not UNBOUND


def _is_used_up(variable: Variable, value: Any) -> bool:
    """Whether this is a closed file, or an emptied iterator where the set-up has put None."""
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        is_pythons = scopes.origin_of(type(value).__module__) == "python"
        is_new = variable.start_type is type(None)
        return is_pythons and is_new and operator.length_hint(value, -1) == 0
    return isinstance(value, io.IOBase) and value.closed


def _is_worth_storing(variable: Variable, value: Any, form: _Form) -> bool:
    """Leave out the texts and the large leftovers that no set-up has announced.

    A text may be a secret. Code that does need such a variable stops with a `NameError`.
    """
    if variable.was_set_up or variable.is_made_once or not variable.scope.has_temporaries:
        return True
    if variable.origin is Origin.EPOCH:
        return variable.change is not Change.NONE or not form.has_text
    is_like_weights = not variable.is_temporary and (form.name == "state" or type(value) in DICTS)
    return not form.has_text and (form.size_bytes <= SMALL_BYTES or is_like_weights)


def _form(variable: Variable, value: Any, tracker: Tracker) -> _Form | None:
    if type(value) in values.NUMBERS:
        return _Form("value", value)
    if value is UNBOUND:
        return _Form("unbound")
    holder = tracker.holder_of(value)
    if holder and holder is not variable and holder.origin is Origin.SET_UP:
        return _same_as(holder)
    if value in tracker.owned:
        return _Form("layer", name) if (name := tracker.owned.layer_name(value)) else None
    if size := values.measure(value):
        is_remade = variable.origin is Origin.EPOCH and variable.change is Change.NONE
        if is_remade and size.size_bytes > MAX_REMADE_BYTES:
            return _Form("hash", variable.hash or fingerprint(value))
        return _sized("value", value, tracker)
    if keeper := values.stateful(value):
        can_load = variable.change is not Change.REBOUND or _can_remake(variable, value, tracker)
        return _sized("state", keeper.state_dict(), tracker) if can_load else None
    if variable.change is Change.REBOUND and _can_build(variable, value):
        return _sized("fields", values.fields_of(value) or UNBOUND, tracker)
    return None


def _can_build(variable: Variable, value: Any) -> bool:
    """Whether a resumed program can make an object like this one from its attributes alone."""
    kind: Any = type(value)
    is_found = kind is variable.start_type or "<locals>" not in kind.__qualname__
    is_plain = kind.__new__ is object.__new__ and not isinstance(value, Mapping)
    return is_found and is_plain and scopes.is_searched(value)


def _same_as(holder: Variable) -> _Form:
    return _Form("same", [holder.scope.name, holder.key])


def _sized(name: str, contents: Any, tracker: Tracker) -> _Form | None:
    if not (size := values.measure(contents)):
        return None

    def alone(leaf: Any) -> Any:
        if weight := tracker.owned.weight_in(leaf):
            size.size_bytes -= leaf.nbytes
            return [WEIGHT, weight, type(leaf) is not sys.modules["torch"].Tensor]
        # A view would be saved with all of the memory that it is a part of.
        is_view = torch_internals.base_of(leaf) is not None
        return leaf.detach().clone() if is_view else leaf if leaf.is_leaf else leaf.detach()

    contents = values.with_tensors(contents, alone) if size.has_tensors else contents
    return _Form(name, contents, max(size.size_bytes, 0), size.has_text)


def _can_remake(variable: Variable, value: Any, tracker: Tracker) -> bool:
    """Whether a resumed program has an object into which the state of this one can be loaded."""
    if values.is_module(value):
        return model_for(_class_name(value), tracker) is not None
    if isinstance(values.stateful(value), Adapter):
        return not values.is_tensor_subclass(value)
    # A new optimizer or scheduler works on other objects than the one that the set-up makes.
    is_torchs = any(base.__module__.startswith("torch.optim") for base in type(value).__mro__)
    return type(value) is variable.start_type and not is_torchs


def model_for(class_name: str, tracker: Tracker) -> Any:
    """A module of this class that the set-up has made, of which a copy can be loaded. Or None."""
    every = (each for root in tracker.modules() for each in (root, getattr(root, "module", root)))
    return next((each for each in every if _class_name(each) == class_name), None)


def _class_name(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def _attributes_of(module: Any) -> dict[str, dict[str, Any]]:
    """What a module's state dict leaves out, and its copy would else take from another module."""
    found: dict[str, dict[str, Any]] = {}
    for scope in scopes.within("", module):
        for key, value in scope.bound.items():
            is_tensor = formats.is_plain_tensor(value)
            if scope.is_variable(key) and (is_tensor or type(value) in values.NUMBERS):
                found.setdefault(scope.name, {})[key] = value.detach() if is_tensor else value
    return found


def _entry(variable: Variable, form: _Form) -> dict[str, Any]:
    entry = {
        "value": form.value,
        "form": form.name,
        "place": (variable.scope.name, variable.key),
        "origin": variable.origin.name,
        "change": variable.change.name,
    }
    value = variable.value
    if form.name in ("state", "fields"):
        entry["class"] = _class_name(value)
    if form.name == "state" and values.is_module(value):
        entry["training"] = [each.training for each in value.modules()]
        entry["requires_grad"] = [each.requires_grad for each in value.parameters()]
        if variable.change is Change.REBOUND:
            entry["attributes"] = _attributes_of(value)
    elif formats.is_plain_tensor(value) and value.is_leaf and value.requires_grad:
        entry["requires_grad"] = True
    if variable.setting is not None:
        entry["setting"] = variable.setting
    if variable.start_hash is not None:
        entry["start_hash"] = variable.start_hash
    return entry
