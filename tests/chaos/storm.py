"""One experiment under bursts of overlapping faults, and the checks that follow it."""

import random
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from botocore.exceptions import ClientError

from tests.chaos import promises
from tests.chaos.experiment import MAX_WORKERS, Experiment
from tests.chaos.faults import SOLITARY

BURSTS = 1, 1, 1, 3, 6, 9, 12, 15
MAX_GAP_S = 1.5
STEPS_A_FAULT = 15


def weather(world, folder, workload, seed, count, weights):
    """The faults that struck, and the promises that were broken.

    The seed sets which faults come in which order. What they hit also depends on timing.
    """
    steps = STEPS_A_FAULT * count + workload.spare_steps
    with Experiment(world, folder, workload, steps) as experiment:
        try:
            _strike_to_its_end(experiment, random.Random(seed), count, weights)
            breaches = list(promises.breaches(experiment))
        except AssertionError as error:
            breaches = [f"no_endless_wait: {error}"]
        for run in experiment.runs():
            for attempt in run.attempts:
                why = attempt.error or attempt.note or ""
                print(f"  attempt {attempt.number} ({attempt.workers}): {attempt.outcome} {why}")
            print(f"  {run.run_id} is {run.status} at {run.step}, waiting for {run.waiting_for}")
        experiment.shows_output = bool(breaches)
        return _landed(experiment), breaches


def _strike_to_its_end(experiment, chance, count, weights):
    experiment.tend_until(
        lambda: any(len(run.checkpoints) > 1 for run in experiment.runs()), "the first checkpoints"
    )
    if experiment.workload.is_elastic:  # it may have started before every node had joined
        _until_calm(experiment)
    while (left := count - len(_landed(experiment))) > 0 and not experiment.is_near_its_end():
        _burst(experiment, chance, min(chance.choice(BURSTS), left), weights)
        _until_calm(experiment)
    experiment.raise_flag("hurry")
    experiment.tend_until(experiment.is_finished, "the end", 120 + 20 * experiment.trials)


def _landed(experiment):
    return [strike for strike in experiment.strikes if not strike.missed]


def _burst(experiment, chance, size, weights):
    kinds = chance.choices(list(weights), list(weights.values()), k=size)
    kinds = kinds[:1] if kinds[0] in SOLITARY else [kind for kind in kinds if kind not in SOLITARY]
    with ThreadPoolExecutor(size := len(kinds)) as threads:
        striking, delay_s = [], chance.uniform(0.3, 1.3)  # or each would follow a commit
        for kind in kinds:
            own = random.Random(chance.random())
            striking.append(threads.submit(_strike, experiment, kind, own, delay_s, size == 1))
            delay_s += chance.uniform(0, MAX_GAP_S)
        experiment.tend_until(lambda: all(s.done() for s in striking), "the faults to lift", 200)
    for each in striking:
        each.result()


def _strike(experiment, kind, chance, delay_s, alone):
    time.sleep(delay_s)
    fault = kind(experiment, chance)
    try:
        strike = next(fault)
    except (StopIteration, psutil.NoSuchProcess, ClientError, httpx.HTTPError):
        return  # there was nothing to hit, or another fault got there first
    strike.kind, strike.alone = kind.__name__, alone
    experiment.strikes.append(strike)
    where = " ".join(f"{k}={v!s:.60}" for k, v in vars(strike).items() if v and k != "kind")
    print(f"  {time.strftime('%X')} {strike.kind} {where}")
    time.sleep(strike.lasts_s)
    next(fault, None)


def _until_calm(experiment):
    """Until each open attempt has taken a step from now on, and that step is committed.

    An elastic group must also have grown onto every new node.
    """
    reached = defaultdict(int)
    for note in experiment.notes("step"):
        reached[note["run"]] = note["step"]

    def trains(run):
        last, newest = run.attempts[-1], run.checkpoints[-1] if run.checkpoints else None
        may_grow = experiment.workload.is_elastic and last.workers < MAX_WORKERS
        return (
            newest
            and newest.attempt == last.number
            and newest.step > reached[run.run_id] + 1
            and sum(note["run"] == run.run_id for note in experiment.trainers()) == last.workers
            and not (may_grow and experiment.world.has_idle_newcomer(run))
        )

    def is_calm():
        if {run.status for run in experiment.started()} - {"RUNNING", "FINISHED"}:
            return False
        runs = experiment.runs(ended=False)
        busy = [run for run in runs if run.attempts and not run.attempts[-1].outcome]
        return all(map(trains, busy)) if busy else experiment.is_finished()

    experiment.tend_until(is_calm, "training to go on")
