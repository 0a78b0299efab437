"""Keeps the state of a Trainer's callbacks that are an `ExportableState`."""

import copy
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

from transformers import Trainer, TrainerState
from transformers.trainer_callback import ExportableState


def named(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """The callbacks by their classes' names, with a number from the second of a class on."""
    seen = Counter[str]()
    for callback in trainer.callback_handler.callbacks:
        kind = type(callback).__name__
        seen[kind] += 1
        yield kind if seen[kind] == 1 else f"{kind} {seen[kind]}", callback


def exported(trainer: Trainer) -> Any:
    """The callbacks' states as `trainer_state.json` holds them."""
    candidates: list[Any] = [*trainer.callback_handler.callbacks, trainer.control]
    stateful: Any = [each for each in candidates if isinstance(each, ExportableState)]
    return TrainerState(stateful_callbacks=stateful).stateful_callbacks


class Callbacks:
    """Restores each callback in place, where the Trainer would build another from saved arguments.

    So the user's references to it stay good, and an argument that the user has changed wins.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.arguments = {
            name: copy.deepcopy(each.state().get("args", {})) for name, each in self._exportable()
        }
        """What each callback was built with."""
        self.problems: dict[str, str] = {}
        """For each callback, what `state_dict` has found that a resume would lose."""

    def state_dict(self) -> dict[str, Any]:
        return {name: self._state(name, each) for name, each in self._exportable()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, callback in self._exportable():
            if name not in states:
                continue
            state = copy.deepcopy(states[name])
            attributes = vars(callback.from_state(state)) if _builds_itself(callback) else state
            for key, value in attributes.items():
                setattr(callback, key, value)

    def _state(self, name: str, callback: ExportableState) -> dict[str, Any]:
        state = callback.state()
        if _builds_itself(callback):
            return state
        # An argument that has moved since the callback was built is state, not a setting.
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


def _builds_itself(callback: ExportableState) -> bool:
    return inspect.getattr_static(callback, "from_state") is not vars(ExportableState)["from_state"]
