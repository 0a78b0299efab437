"""Saves and restores the state of a Trainer's `ExportableState` callbacks, for `checkpointer`."""

import copy
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

from transformers import Trainer, TrainerState
from transformers.trainer_callback import ExportableState


def named(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """Yield each callback with its class name. The second of a class gets "Name 2", and so on."""
    seen = Counter[str]()
    for callback in trainer.callback_handler.callbacks:
        kind = type(callback).__name__
        seen[kind] += 1
        yield kind if seen[kind] == 1 else f"{kind} {seen[kind]}", callback


def exported(trainer: Trainer) -> Any:
    """Return the callbacks' states in the form that `trainer_state.json` holds."""
    candidates: list[Any] = [*trainer.callback_handler.callbacks, trainer.control]
    stateful: Any = [each for each in candidates if isinstance(each, ExportableState)]
    return TrainerState(stateful_callbacks=stateful).stateful_callbacks


class Callbacks:
    """Restores each callback in place, whereas the Trainer would build a new one.

    The user's references to a callback thus stay valid, and an argument that the user has changed
    wins over the saved one.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.arguments = {
            name: copy.deepcopy(each.state().get("args", {})) for name, each in self._exportable()
        }
        """The arguments that each callback was built with, by the callback's name."""
        self.problems: dict[str, str] = {}
        """A warning for each callback in which `state_dict` has found state that a resume loses."""

    def state_dict(self) -> dict[str, Any]:
        return {name: self._state(name, each) for name, each in self._exportable()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, callback in self._exportable():
            if name not in states:
                continue
            state = copy.deepcopy(states[name])
            attributes = vars(callback.from_state(state)) if _has_from_state(callback) else state
            for key, value in attributes.items():
                setattr(callback, key, value)

    def _state(self, name: str, callback: ExportableState) -> dict[str, Any]:
        state = callback.state()
        if _has_from_state(callback):
            return state
        # An argument that has changed since the callback was built is state, not a setting.
        first = self.arguments.get(name, {})
        moved = {
            key: value for key, value in state.get("args", {}).items() if value != first.get(key)
        }
        rest = {key: value for key, value in state.items() if key not in ("args", "attributes")}
        if lost := [key for key in moved | rest if not hasattr(callback, key)]:
            self.problems[name] = (
                f"a resume will lose {', '.join(lost)} of the callback {name}. "
                'Have its state() list what changes under "attributes".'
            )
        return moved | rest | dict(state.get("attributes", {}))

    def _exportable(self) -> list[tuple[str, Any]]:
        return [pair for pair in named(self._trainer) if isinstance(pair[1], ExportableState)]


def _has_from_state(callback: ExportableState) -> bool:
    """Return whether the callback overrides `from_state`."""
    return inspect.getattr_static(callback, "from_state") is not vars(ExportableState)["from_state"]
