"""The promises, checked from outside: on the bucket, on Ray, and on the trainers' own notes.

Each check yields a line for each breach. That no wait is endless is checked while the faults
strike, as the run must train again after each burst.
"""

import functools
import io
import json
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import ray
import torch

import relight
from tests.ray_cluster import reservations
from tests.waiting import is_alive

LINGER_S = 30
PAUSES = {"trainer_paused", "worker_paused", "raylet_paused", "owner_paused"}
NODE_FAULTS = {"worker_killed", "worker_paused", "raylet_killed", "raylet_paused", "notice"}


def one_owner(trial, run, unbroken):
    term, nonces = None, set()
    for index, entry in enumerate(_log(trial)):
        term = index if entry["record"]["kind"] == "claimed" else term
        if entry["term"] != term:
            yield f"record {index} was written in term {entry['term']}, during term {term}"
        if entry["nonce"] in nonces:
            yield f"record {index} was written twice"
        nonces.add(entry["nonce"])
    if [attempt.number for attempt in run.attempts] != list(range(1, len(run.attempts) + 1)):
        yield "the attempts are not numbered in order"


def only_whole_checkpoints(trial, run, unbroken):
    damaged = {strike.file for strike in trial.strikes if strike.file}
    commits = {}
    for index, entry in enumerate(_log(trial)):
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
    trained = {(n["step"], n["weights"]) for n in trial.notes("step", run=run.run_id)}
    for note in trial.notes("restored", run=run.run_id):
        known = not note["restored"] or (note["restored"], note["weights"]) in trained
        told = note["restored"] == run.attempts[note["attempt"] - 1].from_step
        if not (known and told and note["whole"]):
            yield f"a trainer restored what was never saved: {note}"
    for problem in relight.verify(trial.storage, run.run_id):
        if not any(file.rpartition("/")[2] in problem for file in damaged):
            yield problem


def same_result(trial, run, unbroken):
    rounding = 1e-9 if trial.elastic else 0
    try:
        torch.testing.assert_close(
            _weights(trial, run), _weights(trial, unbroken), rtol=rounding, atol=rounding
        )
    except AssertionError as difference:
        yield str(difference)
    expected = {step: batch for (_, step), batch in _batches(trial, unbroken).items()}
    seen = _batches(trial, run)
    if missing := expected.keys() - {step for _, step in seen}:
        yield f"step {min(missing)} was never taken"
    for (attempt, step), batch in seen.items():
        if batch != expected[step]:
            yield f"step {step} saw other samples in attempt {attempt}"


def a_notice_costs_nothing(trial, run, unbroken):
    calm = {strike.node for strike in trial.strikes if strike.kind == "notice" and strike.alone}
    saved = {e["record"]["commit"]["step"] for e in _log(trial) if "retires" in e["record"]}
    for attempt, following in pairwise(run.attempts):
        if attempt.outcome in ("preempted", "resized", "cancelled"):
            steps = trial.steps(run=run.run_id, attempt=attempt.number)
            reached = max(steps, default=attempt.from_step)
            free = reached in saved or reached <= following.from_step
            if not free and "are lost" not in attempt.note:
                yield f"attempt {attempt.number} lost step {reached}, and said: {attempt.note}"
            if not free and any(node[:8] in attempt.note for node in calm):
                yield f"a notice with no other fault cost steps: {attempt.note}"


def a_crash_costs_no_step(trial, run, unbroken):
    """A step is noted just before its end, so the last that all ranks noted may be unfinished."""
    for strike in trial.strikes:
        if strike.alone and strike.kind == "trainer_killed":
            attempt, following = run.attempts[strike.attempt - 1 :][:2]
            noted = (step for number, step in _batches(trial, run) if number == attempt.number)
            if attempt.workers > 1 and following.from_step < max(noted, default=0) - 1:
                yield f"attempt {following.number} began at {following.from_step}: {attempt.note}"


def files_are_kept(trial, run, unbroken):
    """All of an attempt that lost no node, and the code."""
    with tempfile.TemporaryDirectory() as folder:
        kept = relight.fetch(trial.storage, run.run_id, f"{folder}/outputs", outputs=True)
        code = relight.fetch(trial.storage, run.run_id, f"{folder}/code", code=True)
        if (code / "train.py").read_text() != (Path(__file__).parent / "job/train.py").read_text():
            yield "the stored code is not the job's"
        calm = {s.attempt for s in trial.strikes if s.alone and s.kind == "trainer_killed"}
        for number in (*calm, len(run.attempts)):
            for rank in range(run.attempts[number - 1].workers):
                if not (kept / f"began-{number}-{rank}").exists():
                    yield f"the file of rank {rank} in attempt {number} is lost"


def scores_are_their_checkpoints(trial, run, unbroken):
    trained = {(n["step"], n["weights"]) for n in trial.notes("step", run=run.run_id)}
    for step, score in relight.read_metrics(trial.storage, run.run_id)["weights"]:
        if (step, score) not in trained:
            yield f"the score of step {step} is of other weights"
    if "weights" not in run.checkpoints[-1].metrics:
        yield "the last checkpoint was never scored"


def nothing_left_behind(trial, run, unbroken):
    deadline = time.monotonic() + LINGER_S  # a replaced owner may only just have woken
    while (left := list(_leftovers(trial, run))) and time.monotonic() < deadline:
        trial.recover()
        time.sleep(1)
    yield from left


def the_true_cause(trial, run, unbroken):
    for attempt in run.attempts:
        if attempt.outcome in ("failed", "lost") and not any(
            _explains(strike, attempt) for strike in trial.strikes
        ):
            yield f"no fault explains attempt {attempt.number}: {attempt.error!r}"
    for strike in trial.strikes:
        if strike.alone and strike.kind in ("trainer_killed", "worker_killed", "bit_flipped"):
            attempt = run.attempts[strike.attempt - 1]
            if attempt.outcome == "failed" and not _explains(strike, attempt):
                yield f"{strike} was reported as {attempt.error!r}"


CHECKS = (
    one_owner,
    only_whole_checkpoints,
    same_result,
    a_notice_costs_nothing,
    a_crash_costs_no_step,
    files_are_kept,
    scores_are_their_checkpoints,
    nothing_left_behind,
    the_true_cause,
)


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


def _leftovers(trial, run):
    s3 = trial.world.s3.client()
    for note in trial.notes("pid"):
        if is_alive(note["pid"]):
            yield f"the trainer {note} is alive"
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "relight.tasks.worker.fork_server" in process.cmdline():
                yield f"the process {process.pid} is alive"
    if held := reservations(run.run_id):
        yield f"Ray still has the reservations {held}"
    for actor in ray._private.state.actors(actor_state_name="ALIVE").values():
        yield f"a {actor['ActorClassName']} is alive"
    for folder in Path(tempfile.gettempdir()).glob("relight-slots-*"):
        yield f"{folder} is still there"
    for upload in s3.list_multipart_uploads(Bucket=trial.bucket).get("Uploads", []):
        yield f"the upload of {upload['Key']} is unfinished"
    kept = [*run.checkpoints, *(aside.commit for aside in run.set_aside)]
    needed = {f"{run.run_id}/{c.folder}/{file.name}" for c in kept for file in c.files}
    for key in sorted(set(_keys(trial, "checkpoints")) - needed):
        yield f"{key} belongs to no checkpoint"
    for flow_run in trial.world.prefect.flow_runs(run.run_id):
        if flow_run["state_type"] not in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED"):
            yield f"the flow run {flow_run['id']} is still {flow_run['state_type']}"


def _keys(trial, folder):
    pages = trial.world.s3.client().get_paginator("list_objects_v2")
    for page in pages.paginate(Bucket=trial.bucket, Prefix=f"{trial.run_id}/{folder}/"):
        yield from (entry["Key"] for entry in page.get("Contents", []))


def _read(trial, key):
    return trial.world.s3.client().get_object(Bucket=trial.bucket, Key=key)["Body"].read()


@functools.cache
def _log(trial):
    return [json.loads(_read(trial, key)) for key in _keys(trial, "log")]


def _weights(trial, run):
    assert run.checkpoints[-1].step == trial.steps_in_all
    data = _read(trial, f"{run.run_id}/{run.checkpoints[-1].folder}/model.pt")
    return torch.load(io.BytesIO(data), weights_only=True)


def _batches(trial, run):
    """By attempt and step, the samples of each step that every rank finished."""
    shares = defaultdict(list)
    for note in trial.notes("indices", run=run.run_id):
        shares[note["attempt"], note["step"]].append(note["indices"])
    return {
        (attempt, step): sorted(index for part in parts for index in part)
        for (attempt, step), parts in shares.items()
        if len(parts) == run.attempts[attempt - 1].workers
    }
