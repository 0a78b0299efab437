"""A thread in the trainer that looks at what the user's code is doing, a few times a second."""

import os
import random
import sys
import threading
import time
from itertools import pairwise
from types import FrameType

from relight.schema.reference import Reference
from relight.tasks.worker import preload
from relight.tasks.worker.channel import Channel
from relight.tasks.worker.trainer_messages import Imported, OwnTime
from relight.tasks.worker.trainer_session import TrainerSession

SAMPLE_S = 0.05
WINDOW_SAMPLES = 100
WINDOW_STEPS = 10
SCRIPT_IMPORTS_S = 20
"""By then a script that never calls relight is taken to have imported what it needs."""

WAITING_IN = ("/torch/distributed/", "/torch/autograd/", "/relight/tasks/worker/")
"""DDP waits for its peers inside backward, so all of backward counts as waiting."""


class Lookout(threading.Thread):
    def __init__(self, slot: Channel, calls: TrainerSession, entry: Reference) -> None:
        super().__init__(name="relight-lookout", daemon=True)
        self._slot, self._calls, self._entry = slot, calls, entry
        self._known = set(sys.modules)
        self._random = random.Random()  # the global generator is the user's

    def run(self) -> None:
        patience = time.monotonic() + SCRIPT_IMPORTS_S
        while not self._calls.step and (self._entry.function or time.monotonic() < patience):
            time.sleep(SAMPLE_S)
        modules = preload.libraries(self._known, None if self._entry.file else self._entry.source)
        self._slot.send(Imported(modules, os.environ.copy()))
        while not self._calls.step:
            time.sleep(1)
        if self._calls.context.world_size > 1:
            windows = iter(self._own_step_s, None)
            for earlier, later in pairwise(windows):  # a pause or a hang spoils only one window
                self._slot.send(OwnTime(min(earlier, later)))

    def _own_step_s(self) -> float:
        """Ranks in lockstep all take the same time a step: the slow one never waits."""
        main, first_step = threading.main_thread().ident or 0, self._calls.step
        began, samples, own = time.monotonic(), 0, 0
        while samples < WINDOW_SAMPLES or self._calls.step - first_step < WINDOW_STEPS:
            time.sleep(self._random.uniform(0, 2 * SAMPLE_S))  # never in phase with the steps
            samples += 1
            own += not _is_waiting(sys._current_frames().get(main))
        return own / samples * (time.monotonic() - began) / (self._calls.step - first_step)


def _is_waiting(frame: FrameType | None) -> bool:
    return frame is None or any(place in frame.f_code.co_filename for place in WAITING_IN)
