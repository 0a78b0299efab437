"""`relight check`: trains a job unbroken and again with kills, and compares the checkpoints."""

import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from relight.flows.starting.launch import launch
from relight.schema.bounds import MAX_STEP
from relight.schema.job.model import Job
from relight.schema.job.sections import Checkpoints, Workers
from relight.schema.run import Commit, Run, Status
from relight.storage.store import Store
from relight.tasks.controller.reporter import Watcher
from relight.tasks.trainer.checked_session import Plan, PlannedFault
from relight.training.state.checks.differences import Difference, differences
from relight.training.state.manifest import MANIFEST
from relight.training.state.stored import opened

MAX_KILLS = 5


@dataclass(frozen=True)
class Exact:
    resumed_from: Sequence[int]
    compared: Sequence[int]
    rescued: Sequence[int] = ()


@dataclass(frozen=True)
class Differs:
    step: int
    differences: Sequence[Difference]
    resumed_from: int | None
    """None if two unbroken runs differ: the code is not deterministic."""


@dataclass(frozen=True)
class Failed:
    run: Run
    resumed_from: int | None


@dataclass(frozen=True)
class StartedOver:
    resumed_from: int
    saved: int


@dataclass(frozen=True)
class TooFewCheckpoints:
    steps: Sequence[int]


Verdict = Exact | Differs | Failed | StartedOver | TooFewCheckpoints


def check(job: Job, steps: int, name: str, watcher: Watcher, say: Callable[[str], None]) -> Verdict:
    """Judge whether the job resumes exactly. Its runs, named after `name`, stay in its storage."""

    def train(suffix: str, plan: Plan) -> Run:
        run = launch(_planned(job, plan), f"{name}-{suffix}", watcher=watcher)
        if run is None or run.status == Status.ABORTED:
            raise KeyboardInterrupt
        return run

    plan = Plan(steps, sorted({min(2, steps - 1), steps // 3 + 1, 2 * steps // 3 + 1, steps}))
    say(f"Training {steps} steps, unbroken.")
    if failed := _failure(unbroken := train("unbroken", plan)):
        return failed
    if len(saved := sorted(_by_step(unbroken))) < 2:
        return TooFewCheckpoints(saved)

    kills = _spread(saved[:-1], MAX_KILLS)
    say(f"Training again, with a kill after steps {', '.join(map(str, kills))}.")
    killed = train("killed", Plan(saved[-1], plan.saves, kills))
    if problem := _failure(killed) or _start_over(killed):
        return problem
    resumed_from = [step for attempt in killed.attempts if (step := attempt.from_step) in kills]
    found, rescued = _first_difference(job, unbroken, killed), []

    faults = [step + 2 for step in kills if step + 2 < saved[-1] and step + 1 not in saved]
    if not found and faults and job.checkpoint.rescue and _uses_state(unbroken):
        say(f"Training again, with a failure in steps {', '.join(map(str, faults))}.")
        struck = train("rescued", Plan(saved[-1], plan.saves, faults=faults))
        if failed := _failure(struck):
            return failed
        rescued = [
            a.from_step for a in struck.attempts[1 : len(faults) + 1] if a.restored_from == "peer"
        ]
        if found := _first_difference(job, unbroken, struck):
            resumed_from = [attempt.from_step for attempt in struck.attempts]
    if not found:
        return Exact(resumed_from, saved, rescued)

    step, files = found
    if step <= kills[0]:
        return Differs(step, files, None)
    say(f"Step {step} differs. Training unbroken once more, to see if the kills are why.")
    if failed := _failure(again := train("again", plan)):
        return failed
    if found := _first_difference(job, unbroken, again):
        return Differs(*found, None)
    return Differs(step, files, max((each for each in resumed_from if each < step), default=0))


@contextmanager
def in_temporary_storage(job: Job, is_beside_runs: bool) -> Iterator[Job]:
    """Give the job a storage that is removed afterwards. Beside its runs, other nodes see it."""
    if not is_beside_runs:
        with tempfile.TemporaryDirectory(prefix="relight-check-") as folder:
            yield job.model_copy(update={"storage": folder, "storage_options": {}})
        return
    storage, folder = Store(job.storage, job.storage_options), f"_check-{uuid.uuid4().hex[:8]}"
    try:
        yield job.model_copy(update={"storage": f"{job.storage.rstrip('/')}/{folder}"})
    finally:
        storage.remove(f"{folder}/{name}" for name in storage.at(folder).sizes())


def _planned(job: Job, plan: Plan) -> Job:
    """Set the job to one size, no timed saves, and no retries but for the planned kills."""
    size, budgets = job.workers.sizes[0], {"max_failures_without_progress": 1}
    return job.model_copy(
        update={
            "env": job.env | plan.as_env(),
            "workers": Workers(min=size, max=size, per_node=job.workers.per_node),
            "rank_resources": {r: own for r, own in job.rank_resources.items() if r < size},
            "checkpoint": Checkpoints(
                every_steps=MAX_STEP, keep=MAX_STEP, rescue=bool(plan.faults)
            ),
            "failure": job.failure.model_copy(
                update=budgets | {"max_failures": len([*plan.kills, *plan.faults]) + 1}
            ),
            "callbacks": [],
            **dict.fromkeys(("start_from", "evaluate", "sweep")),
        }
    )


def _spread(steps: Sequence[int], count: int) -> list[int]:
    """Choose at most `count` evenly spaced steps, with the first and the last."""
    return sorted({steps[round(at * (len(steps) - 1) / (count - 1))] for at in range(count)})


def _failure(run: Run) -> Failed | None:
    """The first failure that was no planned kill."""
    for attempt in run.attempts:
        error = attempt.error
        is_planned = (
            error
            and error.rank == 0
            and attempt.progressed
            and ("SIGKILL" in error.message or error.type == PlannedFault.__name__)
        )
        if attempt.outcome != "finished" and not is_planned:
            at_fault = run.model_copy(update={"error": error or run.error})
            return Failed(at_fault, attempt.from_step if attempt.number > 1 else None)
    return None if run.status == Status.FINISHED else Failed(run, None)


def _uses_state(run: Run) -> bool:
    return any(file.name == MANIFEST for file in run.checkpoints[-1].files)


def _start_over(run: Run) -> StartedOver | None:
    for commit in run.checkpoints:
        if commit.step < (from_step := run.attempts[commit.attempt - 1].from_step):
            return StartedOver(from_step, commit.step)
    return None


def _by_step(run: Run) -> dict[int, Commit]:
    """Each step's last checkpoint, of those whose files relight holds."""
    return {commit.step: commit for commit in run.checkpoints if commit.folder}


def _first_difference(job: Job, one: Run, other: Run) -> tuple[int, list[Difference]] | None:
    ours, theirs = _by_step(one), _by_step(other)
    for step in sorted(ours):
        if step not in theirs:
            return step, [Difference("", "", "only one of the runs saved this step")]
        if found := _compare(job, ours[step], theirs[step]):
            return step, found
    return None


def _compare(job: Job, one: Commit, other: Commit) -> list[Difference]:
    names = {file.name for file in (*one.files, *other.files)}
    equal = {file.name for file in set(one.files) & set(other.files)}

    @contextmanager
    def fetched(commit: Commit) -> Iterator[Path]:
        with opened(commit, job.storage_options) as checkpoint:
            yield checkpoint.fetch(names - equal)

    with fetched(one) as ours, fetched(other) as theirs:
        return list(differences(names, ours, theirs, equal))
