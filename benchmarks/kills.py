"""Kills a rank in mid-step, and measures what that costs."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from benchmarks.training import (
    RELIGHT,
    TORCHFT,
    TORCHFT_FOLDER,
    WITHOUT_RAY,
    Size,
    Step,
    Training,
    Workload,
    gaps_s,
)
from tests.waiting import until

SAVE_EVERY = 10
KILL_AFTER = 14, 21, 28
"""Each kill lands halfway through the next step: 4.5, 1.5 and 8.5 steps after a peer's save, so
one in each third of its period. Their mean of 4.8 is a little kinder to it than chance's 5."""
KILL_COST = "A kill to one step further than before"
VICTIM = 1
WAIT_S = 300
"""A runner that has not saved must train all the way from step 0 again."""


class Costs(NamedTuple):
    kills_s: list[float]
    repeated: list[int]
    goodput: list[float]


def measure(
    system: str, size: Size, kill_after: Sequence[int], periods_s: Sequence[float] = ()
) -> Costs:
    if system == TORCHFT and not (TORCHFT_FOLDER / "torchft").is_dir():
        raise RuntimeError(f"torchft is not in {TORCHFT_FOLDER}. Run `make install-torchft`.")
    save_every = None if system in (RELIGHT, WITHOUT_RAY) else SAVE_EVERY
    seed = None if size.is_sharded else 0
    with Training(system, Workload(size, save_every, seed)) as training:
        kills_s, repeated = zip(*(kill(training, step) for step in kill_after), strict=True)
        costs = Costs([*kills_s], [*repeated], goodput(training, periods_s))
    numbers = [step.number for step in training.steps]
    if system == TORCHFT and (any(repeated) or len(set(numbers)) < len(numbers)):
        raise RuntimeError(f"torchft did not recover from its survivor, whose steps were {numbers}")
    kills = (f"{s:.1f} s, {n} repeated" for s, n in zip(kills_s, repeated, strict=True))
    print(f"{system}: {'; '.join(kills)}; median step {median(gaps_s(training.steps)):.2f} s")
    return costs


def goodput(training: Training, periods_s: Sequence[float]) -> list[float]:
    """The share of each period that went into new steps, at the runner's own median step.

    A period runs from the last step before one kill to the last before the next.
    """
    marks = [victims_steps(training)[-1]]
    for period_s in periods_s:
        training.trainer(VICTIM).kill()
        time.sleep(period_s)
        until(lambda: victims_steps(training)[-1].pid != marks[-1].pid, "a new trainer", WAIT_S)
        marks.append(victims_steps(training)[-1])
    step_s = median(gaps_s(victims_steps(training)))
    return [100 * (b.number - a.number) * step_s / (b.at - a.at) for a, b in pairwise(marks)]


def kill(
    training: Training, after: int, strike: Callable[[], object] | None = None
) -> tuple[float, int]:
    """SIGKILL a rank in mid-step. The seconds until it is a step further, and the steps repeated.

    Only the victim's steps count, since a survivor may still finish the step that was under way.
    `strike` is another fault to inject in place of the kill.
    """
    last = first_beyond(training, after - 1)
    victim = training.trainer(VICTIM)
    step_s = median(gaps_s(victims_steps(training)))
    time.sleep(max(last.at + step_s / 2 - time.monotonic(), 0))
    killed_at = time.monotonic()
    (strike or victim.kill)()
    until(lambda: victims_steps(training)[-1].pid != victim.pid, "a new trainer", WAIT_S)
    reached = max(step.number for step in victims_steps(training) if step.pid == victim.pid)
    further = first_beyond(training, reached)
    since = [s for s in victims_steps(training) if s.at > killed_at and s.pid != victim.pid]
    return further.at - killed_at, sum(step.number <= reached for step in since)


def first_beyond(training: Training, number: int) -> Step:
    return until(
        lambda: next((step for step in victims_steps(training) if step.number > number), None),
        f"step {number + 1} under {training.system}",
        WAIT_S,
    )


def victims_steps(training: Training) -> list[Step]:
    training.read()
    return [step for step in training.all_steps if step.rank == VICTIM]
