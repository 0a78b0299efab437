"""The step boundary, at which all ranks are made to agree on when to save."""

import threading

from relight.tasks.worker.messages import Release
from relight.tasks.worker.trainer_messages import Verdict


class Gate:
    """While every gate is held, no rank passes a step; so a step above all of theirs is safe."""

    def __init__(self, every_steps: int | None) -> None:
        self.passed: int | None = None
        self._every_steps = every_steps
        self._orders: list[Release] = []
        self._held = False
        self._changed = threading.Condition()

    def hold(self) -> int | None:
        """The last step that was passed."""
        with self._changed:
            self._held = True
            return self.passed

    def release(self, order: Release | None = None) -> None:
        with self._changed:
            self._orders += [order] if order else []
            self._held = False
            self._changed.notify_all()

    def arrive(self, step: int) -> Verdict:
        with self._changed:
            self._changed.wait_for(lambda: not self._held)
            self.passed = step
            due = [order for order in self._orders if order.step <= step]
            self._orders = [order for order in self._orders if order.step > step]
        if any(order.stop for order in due):
            return "stop"
        return "save" if due or (self._every_steps and step % self._every_steps == 0) else "go"
