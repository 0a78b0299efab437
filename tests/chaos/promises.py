"""The promises, checked from outside: on the bucket, on Ray, and on the trainers' own notes.

Each check yields a line for each breach. That no wait is endless is checked while the faults
strike, as the run must train again after each burst.
"""

import functools
import json
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import dropwhile, pairwise
from pathlib import Path

import psutil
import ray
import torch

import relight
from relight.errors import Refused
from relight.storage import journal, pieces
from tests.chaos.experiment import JOB
from tests.ray_cluster import reservations
from tests.waiting import is_alive

LINGER_S = 30
PAUSES = {"trainer_paused", "worker_paused", "raylet_paused", "owner_paused"}
NODE_FAULTS = {"worker_killed", "worker_paused", "raylet_killed", "raylet_paused", "notice"}
NODE_FAULTS |= {"node_lost_in_a_copy", "both_holders_lost"}


def breaches(experiment):
    """Leftovers are looked for before the unbroken run, whose workers would tidy them up."""
    yield from _named(nothing_left_behind, experiment)
    unbroken = experiment.unbroken()
    for run in experiment.runs():
        for check in CHECKS:
            for line in _named(check, experiment, run, unbroken):
                yield f"{run.run_id}, {line}"
    for sweep in experiment.started() if experiment.workload.is_sweep else ():
        yield from _named(one_owner, experiment, sweep, unbroken)
        yield from _named(each_trial_runs_once, experiment, sweep)


def _named(check, *facts):
    return (f"{check.__name__}: {line}" for line in check(*facts))


def one_owner(experiment, run, unbroken):
    term, nonces = None, set()
    for index, entry in enumerate(_log(experiment, run)):
        term = index if entry["record"]["kind"] == "claimed" else term
        if entry["term"] != term:
            yield f"record {index} was written in term {entry['term']}, during term {term}"
        if entry["nonce"] in nonces:
            yield f"record {index} was written twice"
        nonces.add(entry["nonce"])
    if [attempt.number for attempt in run.attempts] != list(range(1, len(run.attempts) + 1)):
        yield "the attempts are not numbered in order"


def only_whole_checkpoints(experiment, run, unbroken):
    damaged = {strike.file for strike in experiment.strikes_at(run) if strike.file}
    commits = {}
    for index, entry in enumerate(_log(experiment, run)):
        match entry["record"]:
            case {"kind": "committed", "commit": commit}:
                commits[index] = commit
            case {"kind": "damaged", "commit": number}:
                if not any(file.startswith(f"{commits[number]['folder']}/") for file in damaged):
                    yield f"{commits[number]['folder']} was whole, and was taken for damaged"
                commits[number]["aside"] = True
            case {"kind": "attempt_started", "number": number, "from_step": step}:
                newest = [0, *(c["step"] for c in commits.values() if "aside" not in c)][-1]
                if step < newest:
                    yield f"attempt {number} began at step {step}, though {newest} was committed"
    trained = {(n["step"], n["weights"]) for n in experiment.notes("step", run=run.run_id)}
    for note in experiment.notes("restored", run=run.run_id):
        known = not note["restored"] or (note["restored"], note["weights"]) in trained
        told = note["restored"] == run.attempts[note["attempt"] - 1].from_step
        if not (known and told and note["whole"]):
            yield f"a trainer restored what was never saved: {note}"
    for problem in relight.verify(experiment.storage, run.run_id):
        if not any(file.rpartition("/")[2] in problem for file in damaged):
            yield problem


def same_result(experiment, run, unbroken):
    rounding = 1e-9 if experiment.workload.is_elastic else 0
    try:
        torch.testing.assert_close(
            _weights(experiment, run), _weights(experiment, unbroken), rtol=rounding, atol=rounding
        )
    except AssertionError as difference:
        yield str(difference)
    expected = {step: batch for (_, step), batch in _batches(experiment, unbroken).items()}
    seen = _batches(experiment, run)
    # A rank may die between the all-reduce and its note, in a step that the others finish.
    if missing := expected.keys() - set(experiment.steps(run=run.run_id)):
        yield f"step {min(missing)} was never taken"
    for (attempt, step), batch in seen.items():
        if batch != expected[step]:
            yield f"step {step} saw other samples in attempt {attempt}"


def exact_or_loud(experiment, run, unbroken):
    """A resume at another size names `tally`, which is each rank's own. Any other is exact."""
    steps = experiment.notes("step", run=run.run_id)
    tallies = {(n["attempt"], n["rank"], n["step"]): n["tally"] for n in steps}
    lines = list(journal.read_lines(experiment.store.at(run.run_id)))
    named = {line.attempt for line in lines if "tally is each rank's own" in line.text}
    # A lost node or controller takes its last lines along. This one is printed after any warning.
    heard = {line.attempt for line in lines if (line.rank, line.text) == (0, "restored")}
    for note in experiment.notes("restored", run=run.run_id):
        number, rank, step = note["attempt"], note["rank"], note["restored"]
        earlier = [a for a in run.attempts[: number - 1] if (a.number, 0, step) in tallies]
        size, sizes = run.attempts[number - 1].workers, {attempt.workers for attempt in earlier}
        if note["tally"] is None or not sizes:
            continue
        is_exact = any(tallies.get((a.number, rank, step)) == note["tally"] for a in earlier)
        if sizes == {size} and (number in named or not is_exact):
            yield f"attempt {number} kept its size, yet rank {rank} got another tally, or a warning"
        if sizes.isdisjoint({1, size}) and number in heard - named and rank == 0:
            yield f"attempt {number} has another size, and did not say that tally is not exact"
    for line in lines:
        if "not exact" in line.text and "tally is each" not in line.text:
            yield f"a false alarm: {line.text}"


def a_notice_costs_nothing(experiment, run, unbroken):
    calm = {strike.node for strike in _alone("notice", experiment, run)}
    records = (entry["record"] for entry in _log(experiment, run))
    saved = {record["commit"]["step"] for record in records if "retires" in record}
    for attempt, following in pairwise(run.attempts):
        if attempt.outcome in ("preempted", "resized", "cancelled"):
            steps = experiment.steps(run=run.run_id, attempt=attempt.number)
            reached = max(steps, default=attempt.from_step)
            free = reached in saved or reached <= following.from_step
            if not free and "are lost" not in attempt.note:
                yield f"attempt {attempt.number} lost step {reached}, and said: {attempt.note}"
            if not free and any(node[:8] in attempt.note for node in calm):
                yield f"a notice with no other fault cost steps: {attempt.note}"


def a_crash_costs_no_step(experiment, run, unbroken):
    """A step is noted just before its end, so the last that all ranks noted may be unfinished.

    Shards go back to a snapshot. So does any run, if a rank died after the all-reduce, while the
    others ended a step.
    """
    workload = experiment.workload
    for strike in _alone("trainer_killed", experiment, run):
        if strike.attempt < len(run.attempts):
            attempt, following = run.attempts[strike.attempt - 1 :][:2]
            noted = (step for number, step in _batches(experiment, run) if number == attempt.number)
            reason = "left no record of step"
            uses_snapshot = workload.is_sharded or reason in str(attempt.note)
            lost = max(noted, default=0) - following.from_step
            if attempt.workers > 1 and lost > (workload.snapshot_steps if uses_snapshot else 1):
                yield f"attempt {following.number} began {lost} steps back: {attempt.note}"


def a_copy_outlives_its_node(experiment, run, unbroken):
    """If the copy that was under way is lost, the one before it serves."""
    for strike in _alone("node_lost_in_a_copy", experiment, run):
        attempt = run.attempts[strike.attempt - 1]
        if attempt.error and attempt.error.node == strike.node:
            noted = (step for number, step in _batches(experiment, run) if number == attempt.number)
            lost = max(noted, default=0) - run.attempts[attempt.number].from_step
            if lost > 2 * experiment.workload.snapshot_steps:
                yield f"attempt {attempt.number + 1} began {lost} steps back: {attempt.note}"


def files_are_kept(experiment, run, unbroken):
    """All of an attempt that lost no node, and the code."""
    with tempfile.TemporaryDirectory() as folder:
        kept = Path(folder, "outputs")
        with suppress(Refused):  # none is stored, so each is named below
            relight.fetch(experiment.storage, run.run_id, kept, outputs=True)
        code = relight.fetch(experiment.storage, run.run_id, f"{folder}/code", code=True)
        if (code / "train.py").read_text() != JOB.read_text():
            yield "the stored code is not the job's"
        calm = {strike.attempt for strike in _alone("trainer_killed", experiment, run)}
        for number in (*calm, len(run.attempts)):
            for rank in range(run.attempts[number - 1].workers):
                if not (kept / f"began-{number}-{rank}").exists():
                    yield f"the file of rank {rank} in attempt {number} is lost"


def scores_are_their_checkpoints(experiment, run, unbroken):
    trained = {(n["step"], n["weights"]) for n in experiment.notes("step", run=run.run_id)}
    scores = dict(relight.read_metrics(experiment.storage, run.run_id).get("weights", ()))
    for step, score in scores.items():
        if (step, score) not in trained:
            yield f"the score of step {step} is of other weights"
    if "weights" not in (last := run.checkpoints[-1]).metrics:
        yield f"the last checkpoint was never scored: {run.evaluation}"
    elif last.step not in scores:
        yield "the last checkpoint's score is not in the curve"


def each_trial_runs_once(experiment, sweep):
    if [trial.status for trial in sweep.trials] != ["FINISHED"] * experiment.trials:
        yield f"of {experiment.trials} trials: {[trial.status for trial in sweep.trials]}"
    for run in experiment.runs():
        records = [entry["record"] for entry in _log(experiment, run)]
        since = dropwhile(lambda record: record.get("status") != "FINISHED", records)
        if any(record["kind"] == "attempt_started" for record in since):
            yield f"{run.run_id} had finished, and was run again"


def nothing_left_behind(experiment):
    deadline = time.monotonic() + LINGER_S  # a replaced owner may only just have woken
    while (left := list(_leftovers(experiment))) and time.monotonic() < deadline:
        experiment.recover()
        time.sleep(1)
    yield from left


def the_true_cause(experiment, run, unbroken):
    for attempt in run.attempts:
        if attempt.outcome in ("failed", "lost") and not any(
            _explains(strike, attempt) for strike in experiment.strikes_at(run)
        ):
            yield f"no fault explains attempt {attempt.number}: {attempt.error!r}"
    for strike in experiment.strikes_at(run):
        if strike.alone and strike.kind in ("trainer_killed", "worker_killed", "bit_flipped"):
            attempt = run.attempts[strike.attempt - 1]
            if attempt.outcome == "failed" and not _explains(strike, attempt):
                yield f"{strike} was reported as {attempt.error!r}"


CHECKS = (
    one_owner,
    only_whole_checkpoints,
    same_result,
    exact_or_loud,
    a_notice_costs_nothing,
    a_crash_costs_no_step,
    a_copy_outlives_its_node,
    files_are_kept,
    scores_are_their_checkpoints,
    the_true_cause,
)


def _alone(kind, experiment, run):
    return [strike for strike in experiment.strikes_at(run) if strike.alone and strike.kind == kind]


def _explains(strike, attempt):
    error = attempt.error
    match error.type:
        case "TrainerKilled" if strike.kind == "killed_in_recovery":
            return attempt.number - strike.attempt in (0, 1)
        case "ReplicasDiffer" | "ReplicaCorrupted":
            is_named = error.type == "ReplicasDiffer" or error.rank == strike.rank
            return strike.kind == "bit_flipped" and strike.attempt == attempt.number and is_named
        case "ClusterLost" | "WorkerLost" if strike.kind == "head_killed":
            return True
        case "TrainerKilled":
            hit = strike.attempt, strike.rank
            return strike.kind == "trainer_killed" and hit == (attempt.number, error.rank)
        case "WorkerLost":
            return strike.kind in NODE_FAULTS and strike.node == error.node
        case "Stalled" if strike.kind == "trainer_paused":
            return strike.attempt == attempt.number and (
                strike.rank == error.rank or not strike.alone
            )
        case "Stalled":
            return strike.kind in PAUSES and strike.lasts_s > 3
        case "CheckpointDamaged":
            return strike.file is not None and strike.file.rpartition("/")[2] in error.message
        case "OwnerSilent":
            return strike.kind == "owner_paused"
        case "OwnerLost":
            return strike.kind in ("owner_killed", "owner_paused")
    return False


def _leftovers(experiment):
    s3 = experiment.world.s3.client()
    for note in experiment.notes("pid"):
        if is_alive(note["pid"]):
            yield f"the trainer {note} is alive"
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "relight.runtime.worker.fork_server" in process.cmdline():
                yield f"the process {process.pid} is alive"
    if held := reservations(experiment.run_id):
        yield f"Ray still has the reservations {held}"
    for actor in ray._private.state.actors(actor_state_name="ALIVE").values():
        yield f"a {actor['ActorClassName']} is alive"
    for folder in Path(tempfile.gettempdir()).glob("relight-slots-*"):
        yield f"{folder} is still there"
    for upload in s3.list_multipart_uploads(Bucket=experiment.bucket).get("Uploads", []):
        yield f"the upload of {upload['Key']} is unfinished"
    for run in {run.run_id: run for run in (*experiment.started(), *experiment.runs())}.values():
        kept = [*run.checkpoints, *(aside.commit for aside in run.set_aside)]
        needed = {f"{run.run_id}/{path}" for commit in kept for path in pieces.stored_paths(commit)}
        for key in sorted(set(_keys(experiment, f"{run.run_id}/checkpoints/")) - needed):
            yield f"{key} belongs to no checkpoint"
        for flow_run in experiment.world.prefect.flow_runs(run.run_id):
            if flow_run["state_type"] not in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED"):
                yield f"a flow run of {run.run_id} is still {flow_run['state_type']}"


def _keys(experiment, prefix):
    pages = experiment.world.s3.client().get_paginator("list_objects_v2")
    for page in pages.paginate(Bucket=experiment.bucket, Prefix=prefix):
        yield from (entry["Key"] for entry in page.get("Contents", []))


def _log(experiment, run):
    return _entries(experiment, run.run_id)


@functools.cache
def _entries(experiment, run_id):
    get = functools.partial(experiment.world.s3.client().get_object, Bucket=experiment.bucket)
    return [json.load(get(Key=key)["Body"]) for key in _keys(experiment, f"{run_id}/log/")]


def _weights(experiment, run):
    assert run.checkpoints[-1].step == experiment.steps_in_all
    return relight.State.read(run.checkpoints[-1], "model")


def _batches(experiment, run):
    """By attempt and step, the samples of each step that every rank finished."""
    shares = defaultdict(list)
    for note in experiment.notes("indices", run=run.run_id):
        shares[note["attempt"], note["step"]].append(note["indices"])
    return {
        (attempt, step): sorted(index for part in parts for index in part)
        for (attempt, step), parts in shares.items()
        if len(parts) == run.attempts[attempt - 1].workers
    }
