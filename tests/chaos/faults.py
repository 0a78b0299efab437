"""The faults. Each is a generator: it strikes, yields what it hit, and then lifts.

One that finds nothing to hit returns without yielding, and is not counted.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

import relight
from relight.runtime.worker.checkpoints.mirror import Mirror
from relight.storage.runlog import lease
from tests.chaos.experiment import LEASE_S, STALL_S
from tests.waiting import is_alive, until

WEIGHTS = {}
NOTICE_S = 10
NEXT_COPY_S = 10


@dataclass
class Strike:
    lasts_s: float = 0
    run: str | None = None
    attempt: int | None = None
    rank: int | None = None
    node: str | None = None
    file: str | None = None
    kind: str = ""
    alone: bool = False
    """No other fault overlapped with it."""
    missed: bool = False
    """It was lifted before anything met it."""


def fault(weight):
    return lambda function: WEIGHTS.setdefault(function, weight) and function


def _one(chance, choices):
    return chance.sample(choices, min(len(choices), 1))


def _at(trainer, lasts_s=0):
    return Strike(lasts_s, trainer["run"], trainer["attempt"], trainer["rank"], trainer["node"])


def _worker(trainer):
    parents = psutil.Process(trainer["pid"]).parents()
    return [process for process in parents if process.name().startswith("ray::WorkerActor")]


def _owned(experiment):
    """The runs whose controller is alive. A recovery that tidies one up is no controller."""
    running = (run for run in experiment.started() if run.status == "RUNNING")
    return [run for run in running if run.owner == run.trained_by and is_alive(run.owner.pid)]


def _paused(processes, strike):
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield strike
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def _either_side_of(chance, limit_s):
    """Mostly a pause that is ridden out, and sometimes one that is not."""
    return limit_s + chance.uniform(1, 4) if chance.random() < 0.25 else chance.uniform(0.2, 3)


@fault(24)
def trainer_killed(experiment, chance):
    for trainer in _one(chance, experiment.trainers()):
        psutil.Process(trainer["pid"]).kill()
        yield _at(trainer)


@fault(8)
def killed_in_recovery(experiment, chance):
    """A second kill, while the first is rescued, or the next trainers restore from memory."""
    for first in _one(chance, experiment.trainers()):
        psutil.Process(first["pid"]).kill()
        experiment.strikes.append(replace(_at(first), kind="trainer_killed"))
        time.sleep(chance.choice([0.03, 0.3]) * chance.random() * 2)
        for pid in _one(chance, experiment.forked(first["run"])):
            psutil.Process(pid).kill()
            yield Strike(run=first["run"], attempt=first["attempt"])


@fault(4)
def evaluation_killed(experiment, chance):
    for note in experiment.notes("scoring")[-1:]:
        if is_alive(note["pid"]):
            psutil.Process(note["pid"]).kill()
            yield Strike()


@fault(6)
def bit_flipped(experiment, chance):
    """Only replicas can be compared."""
    for trainer in _one(chance, [] if experiment.workload.is_sharded else experiment.trainers()):
        strike = _at(trainer)
        if experiment.read(strike.run).attempts[strike.attempt - 1].workers > 1:
            experiment.raise_flag(name := f"flip-{strike.run}-{strike.attempt}-{strike.rank}")
            yield strike
            _until_it_ends(experiment, strike)
            strike.missed = (experiment.shared / name).exists()


def _until_it_ends(experiment, strike):
    until(lambda: experiment.read(strike.run).attempts[strike.attempt - 1].outcome, strike.kind)


@fault(2)
def head_killed(experiment, chance):
    experiment.world.replace_head()
    yield Strike()


@fault(10)
def trainer_paused(experiment, chance):
    for trainer in _one(chance, experiment.trainers()):
        strike = _at(trainer, _either_side_of(chance, STALL_S))
        yield from _paused([psutil.Process(trainer["pid"])], strike)


@fault(5)
def worker_killed(experiment, chance):
    for trainer in _one(chance, experiment.trainers()):
        for worker in _worker(trainer):
            worker.kill()
            yield _at(trainer)


@fault(6)
def worker_paused(experiment, chance):
    for trainer in _one(chance, experiment.trainers()):
        if worker := _worker(trainer):
            yield from _paused(worker, _at(trainer, _either_side_of(chance, 10)))


@fault(2)
def raylet_killed(experiment, chance):
    for raylet in _one(chance, experiment.world.nodes()):
        strike = Strike(node=raylet.id)
        raylet.crash()
        yield strike


def _with_its_holder(experiment, trainer):
    """The trainer's worker and the one to which that sends its records, each with its raylet."""
    raylets = {
        process: raylet
        for raylet in experiment.world.nodes()
        if raylet.id  # which cannot be looked up once another fault has crashed the raylet
        for process in psutil.Process(raylet.process.pid).children(recursive=True)
        if process.name().startswith("ray::WorkerActor")
    }
    listeners = {
        each.laddr.port: worker
        for worker in raylets
        for each in worker.net_connections()
        if each.status == psutil.CONN_LISTEN
    }
    for source in filter(raylets.__contains__, _worker(trainer)):
        for port in (each.raddr.port for each in source.net_connections() if each.raddr):
            if (holder := listeners.get(port)) and raylets[holder] is not raylets[source]:
                return [(source, raylets[source]), (holder, raylets[holder])]
    return []


def _mirrors_written_at(holder):
    found = {}
    for entry in os.scandir(f"/proc/{holder.pid}/fd"):
        with suppress(FileNotFoundError):
            if Mirror.name in os.readlink(entry):
                found[entry.stat().st_ino] = entry.stat().st_mtime_ns
    return found


@fault(3)
def node_lost_in_a_copy(experiment, chance):
    """The holder is frozen as it begins to fill a mirror, and then one of the two nodes goes."""
    for trainer in _one(chance, experiment.trainers()):
        if not (pair := _with_its_holder(experiment, trainer)):
            return
        (holder, _), (_, victim) = pair[1], chance.choice(pair)
        strike, deadline = replace(_at(trainer), node=victim.id), time.monotonic() + NEXT_COPY_S
        try:
            before = _mirrors_written_at(holder)
            while _mirrors_written_at(holder).items() <= before.items():
                if time.monotonic() > deadline:
                    return
                time.sleep(0.001)
        except OSError:  # another fault has ended the holder
            return
        for _ in _paused([holder], strike):
            victim.crash()
        yield strike


@fault(1.5)
def both_holders_lost(experiment, chance):
    for trainer in _one(chance, experiment.trainers()):
        if raylets := [raylet for _, raylet in _with_its_holder(experiment, trainer)]:
            first, second = (Strike(node=raylet.id, kind="raylet_killed") for raylet in raylets)
            for raylet in raylets:
                raylet.crash()
            experiment.strikes.append(first)
            yield second


@fault(4)
def raylet_paused(experiment, chance):
    """With all that runs on it, as when a machine freezes."""
    for raylet in _one(chance, experiment.world.nodes()):
        root = psutil.Process(raylet.process.pid)
        strike = Strike(_either_side_of(chance, 10), node=raylet.id)
        yield from _paused([root, *root.children(recursive=True)], strike)


@fault(1.2)
def owner_killed(experiment, chance):
    for run in _one(chance, _owned(experiment)):
        psutil.Process(run.owner.pid).kill()
        yield Strike(run=run.run_id)


@fault(4)
def owner_paused(experiment, chance):
    for run in _one(chance, _owned(experiment)):
        strike = Strike(_either_side_of(chance, 2 * LEASE_S), run.run_id)
        yield from _paused([psutil.Process(run.owner.pid)], strike)


@fault(3)
def notice(experiment, chance):
    world = experiment.world
    for raylet in _one(chance, [node for node in world.nodes() if node.name not in world.doomed]):
        world.doomed.add(raylet.name)
        relight.drain(raylet.id, within_s=NOTICE_S)
        yield Strike(NOTICE_S, node=raylet.id)
        raylet.crash()


@fault(3)
def node_added(experiment, chance):
    if experiment.world.add_node():
        yield Strike()


def _spoil(experiment, chance, kind, **which):
    with experiment.world.proxy.inject(kind, **which) as injected:
        yield (strike := Strike(chance.uniform(1, 3)))
    strike.missed = not injected.fired


@fault(12)
def s3_errors(experiment, chance):
    yield from _spoil(experiment, chance, "503", path=chance.choice(["", "/log/", "/checkpoints/"]))


@fault(12)
def s3_lost_replies(experiment, chance):
    method, path = chance.choice([("PUT", "/log/"), ("POST", "upload"), ("PUT", ""), (None, "")])
    yield from _spoil(experiment, chance, "lost_reply", method=method, path=path)


@fault(4)
def s3_hangs(experiment, chance):
    yield from _spoil(experiment, chance, "hang", path=chance.choice(["", "/checkpoints/"]))


@fault(6)
def checkpoint_damaged(experiment, chance):
    """The newest, as long as an older one is whole."""
    if not (running := [run for run in experiment.runs(ended=False) if not run.ended_at]):
        return
    run, s3 = chance.choice(running), experiment.world.s3.client()
    damaged = {strike.file for strike in experiment.strikes_at(run)}
    kept = [c for c in run.checkpoints if c.step < experiment.steps_in_all]
    whole = [c for c in kept if not any(f"{c.folder}/{f.name}" in damaged for f in c.files)]
    if len(whole) > 1:
        file = f"{whole[-1].folder}/{chance.choice(whole[-1].files).name}"
        where = {"Bucket": experiment.bucket, "Key": f"{run.run_id}/{file}"}
        data = bytearray(s3.get_object(**where)["Body"].read())
        match chance.choice(["flipped", "cut short", "missing"]):
            case "flipped":
                data[len(data) // 2] ^= 0x40
                s3.put_object(**where, Body=bytes(data))
            case "cut short":
                s3.put_object(**where, Body=bytes(data[:-1]))
            case "missing":
                s3.delete_object(**where)
        yield Strike(run=run.run_id, file=file)


@fault(1)
def prefect_restarted(experiment, chance):
    world = experiment.world
    if world.prefect_is_up:
        world.prefect_is_up = False
        world.prefect.stop()
        yield Strike(chance.uniform(0, 3))
        world.prefect.start()
        world.prefect_is_up = True


@fault(1.2)
def cancel_and_resume(experiment, chance):
    """`Experiment.tend` resumes it."""
    for run in _one(chance, _owned(experiment)):
        if chance.random() < 0.5 and experiment.world.prefect_is_up:
            experiment.world.prefect.cancel(run.owner.flow_run_id)
        else:
            lease.request_cancel(experiment.store, run)
        yield Strike(run=run.run_id)
        _until_its_term_ends(experiment, run)


def _until_its_term_ends(experiment, run):
    until(lambda: (now := experiment.read(run.run_id)).term > run.term or now.ended_at, "a cancel")


SOLITARY = bit_flipped, head_killed
"""These overlap with no other: a rescue believes a lone survivor, and other faults ask Ray."""
