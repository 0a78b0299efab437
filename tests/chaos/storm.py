"""One run under bursts of overlapping faults, and the checks that follow it."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from botocore.exceptions import ClientError

from tests.chaos import promises
from tests.chaos.faults import SOLITARY
from tests.chaos.world import MAX_WORKERS, Trial
from tests.waiting import until

BURSTS = 1, 1, 1, 3, 6, 9, 12, 15
MAX_GAP_S = 1.5
STEPS_A_FAULT = 15
SPARE_STEPS = 300


def weather(world, folder, seed, count, weights, ballast_mb):
    """The faults that struck, and the promises that were broken.

    The seed sets which faults come in which order. What they hit also depends on timing.
    """
    steps, elastic = STEPS_A_FAULT * count + SPARE_STEPS, seed % 2 == 1
    with Trial(world, folder, steps=steps, elastic=elastic, ballast_mb=ballast_mb) as trial:
        try:
            breaches = _weather(trial, random.Random(seed), count, weights)
        except AssertionError as error:
            breaches = [f"no_endless_wait: {error}"]
        if run := trial.read():
            for attempt in run.attempts:
                why = attempt.note or attempt.error or ""
                print(f"  attempt {attempt.number} ({attempt.workers}): {attempt.outcome} {why}")
            print(f"  {run.status} at step {run.step}, waiting for {run.waiting_for}")
        trial.shows_output = bool(breaches)
        return _landed(trial), breaches


def _weather(trial, chance, count, weights):
    run = trial.until(lambda run: len(run.checkpoints) > 1, "the first checkpoints")
    while (left := count - len(_landed(trial))) > 0 and run.step < trial.steps_in_all - 100:
        _burst(trial, chance, min(chance.choice(BURSTS), left), weights)
        run = _until_calm(trial)
    trial.raise_flag("hurry")
    run = trial.until(lambda run: run.status == "FINISHED", "the run to finish")
    # Before the unbroken run, whose workers would tidy up after this one.
    breaches = _check(promises.nothing_left_behind, trial, run, None)
    unbroken = trial.unbroken()
    others = (check for check in promises.CHECKS if check is not promises.nothing_left_behind)
    return breaches + [line for check in others for line in _check(check, trial, run, unbroken)]


def _check(check, *facts):
    return [f"{check.__name__}: {line}" for line in check(*facts)]


def _landed(trial):
    return [strike for strike in trial.strikes if not strike.missed]


def _burst(trial, chance, size, weights):
    kinds = chance.choices(list(weights), list(weights.values()), k=size)
    kinds = kinds[:1] if kinds[0] in SOLITARY else [kind for kind in kinds if kind not in SOLITARY]
    with ThreadPoolExecutor(size := len(kinds)) as threads:
        striking, delay_s = [], 0
        for kind in kinds:
            own = random.Random(chance.random())
            striking.append(threads.submit(_strike, trial, kind, own, delay_s, size == 1))
            delay_s += chance.uniform(0, MAX_GAP_S)
        until(lambda: all(s.done() for s in striking) or trial.tend(), "the faults to lift", 200)
    for each in striking:
        each.result()


def _strike(trial, kind, chance, delay_s, alone):
    time.sleep(delay_s)
    fault = kind(trial, chance)
    try:
        strike = next(fault)
    except (StopIteration, psutil.NoSuchProcess, ClientError, httpx.HTTPError):
        return  # there was nothing to hit, or another fault got there first
    strike.kind, strike.alone = kind.__name__, alone
    trial.strikes.append(strike)
    where = " ".join(f"{k}={v!s:.60}" for k, v in vars(strike).items() if v and k != "kind")
    print(f"  {time.strftime('%X')} {strike.kind} {where}")
    time.sleep(strike.lasts_s)
    next(fault, None)


def _until_calm(trial):
    """Until live trainers have taken a step from now on, and that step is committed.

    An elastic group must also have grown onto every new node.
    """
    reached = max(trial.steps())

    def is_calm(run):
        if run.status == "FINISHED":
            return True
        last, newest = run.attempts[-1], run.checkpoints[-1]
        if run.status != "RUNNING" or last.outcome or newest.attempt != last.number:
            return False
        if trial.elastic and last.workers < MAX_WORKERS and trial.world.has_idle_newcomer(run):
            return False
        return newest.step > reached + 1 and len(trial.trainers()) == last.workers

    return trial.until(is_calm, "the run to train again")
