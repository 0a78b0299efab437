"""The flow `relight-train`."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed

from relight.flows import failure_policy, hooks, pausing, save_policy, scaling_policy, streams
from relight.flows.base import ServedFlow, current_run_id, flow_run_name, served_flow
from relight.schema.errors import RelightError, RunNotFinished
from relight.schema.job import Job
from relight.schema.records import Ended
from relight.schema.run import Run, Status
from relight.tasks import flow_states, prefect_runner, watcher
from relight.tasks.attempt import decide, start_group, stop_group, supervise
from relight.tasks.cancel import Cancel
from relight.tasks.fleet import Fleet
from relight.tasks.flow_run_page import FlowRunPage
from relight.tasks.owner import Owner
from relight.tasks.policies import Policies
from relight.tasks.promote import promote
from relight.tasks.run import claim_run, ending_for, finish_run, release_workers, tidy_storage
from relight.tasks.story import Story

POLICIES = Policies(
    scaling_policy.size_for,
    scaling_policy.should_grow,
    scaling_policy.avoided_nodes,
    scaling_policy.cannot_start,
    save_policy.interval_s,
    save_policy.carried_over_s,
)


def run_to_its_end(owner: Owner, fleet: Fleet, *, promoting: bool) -> Run:
    ending: Ended | None = None
    try:
        while ending is None:
            attempt = start_group(owner, fleet)
            supervise(owner, attempt)
            ended = stop_group(owner, fleet, attempt)
            ending = decide(owner, ended, failure_policy.decide)
        if promoting and ending.status == Status.FINISHED:
            promote(owner)
    except Exception as error:
        ending = ending_for(error)
    finally:
        release_workers(owner, fleet)
    tidy_storage(owner, ending)
    return finish_run(owner, ending)


def conduct(job: Job, flow: Literal["train", "retrain"], from_step: int | None) -> Any:
    """See the run through, across pauses. Returns the run if it finished, else a Prefect state."""
    # A Prefect retry must resume, and not rewind a second time.
    from_step = from_step if flow_run.run_count <= 1 else None
    with streams.never_blocking():
        while True:
            page = FlowRunPage()
            watchers = [Story(), page, *watcher.current.get()]
            owner = Owner(job.anchored(Path.cwd()), current_run_id(), watchers)
            page.follow(owner)
            with (
                owner.cancel.on_signals(),
                prefect_runner.deferring(),
                closing(page),
                closing(owner),
            ):
                result = own_the_run(owner, flow, from_step)
            if not page.paused or isinstance(result, Run):
                return result
            pausing.leave_if_suspended(page.paused)
            with (cancel := Cancel(wake=lambda: None)).on_signals(), prefect_runner.deferring():
                owner.wait_for("Resume in Prefect")
                if not pausing.is_resumed(cancel):
                    return result
            from_step = None


def own_the_run(owner: Owner, flow: Literal["train", "retrain"], from_step: int | None) -> Any:
    fleet = Fleet(owner, POLICIES)
    try:
        if nothing := claim_run(owner, fleet, flow, from_step):
            return nothing.run or Completed(name="Skipped", message=str(nothing))
        run = run_to_its_end(owner, fleet, promoting=flow == "retrain")
    except RelightError as refusal:
        state = Cancelled if owner.cancel.is_requested() else Failed
        return state(message=str(refusal), data=refusal)
    finished = run.status == Status.FINISHED
    return run if finished else flow_states.state_of(run, data=RunNotFinished(run))


def run_flow(name: str) -> Callable[[Callable[..., Any]], ServedFlow]:
    return served_flow(
        name=name,
        flow_run_name=flow_run_name,
        on_cancellation=[hooks.finish_cancelled],
        on_crashed=[hooks.finish_crashed],
    )


@run_flow("relight-train")
def train(job: Job, run_id: str | None = None, from_step: int | None = None) -> Run:
    """Train until the job is done, through crashes, lost machines and evictions.

    Args:
        job: What to train, and how.
        run_id: Start this run, or go on with it if it exists. Default: a new id.
        from_step: Go back to the checkpoint at this step. Default: the newest.
    """
    run: Run = conduct(job, "train", from_step)
    return run
