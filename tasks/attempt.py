"""The tasks of one attempt: start the group, supervise it, stop it, and decide what follows.

`flows/training.py` calls them in a loop. Each of the first three runs the controller's loop for as
long as the attempt is in one of that task's states (`controller/states/`).
"""

import random
from dataclasses import replace

from relight.errors import Error
from relight.job.sections import Failure
from relight.run import restarts
from relight.run.model import Run, Status
from relight.run.records import Ended
from relight.runtime.controller.cancel import Cancel
from relight.runtime.controller.loop import Controller
from relight.runtime.controller.policies import FailurePolicy, GiveUp, Retry
from relight.runtime.controller.reporter import Reporter
from relight.runtime.controller.states import (
    Draining,
    Failing,
    Rescuing,
    Running,
    Starting,
    Stopping,
)
from relight.storage.runlog.log import Log
from relight.tasks.prefect_ui.states import mark, task_run


@task_run("start group", attempt=lambda controller, log: len(log.run.attempts) + 1)
def start_group(controller: Controller, log: Log) -> None:
    controller.new_attempt()
    controller.run_while(Starting)
    started = log.run.attempts[-1]
    size = f"Workers: {started.workers}, nodes: {len(started.nodes)}."
    step = restarts.known_start(log.run, started)
    mark("Completed", size if step is None else f"From step {step}. {size}")


@task_run("supervise", attempt=lambda controller: controller.attempt.number)
def supervise(controller: Controller) -> None:
    controller.run_while(Running, Stopping, Failing, Rescuing)
    outcome, why = controller.attempt.outcome
    names = {"finished": "Completed", "cancelled": "Stopped"}
    mark(names.get(outcome, outcome.capitalize()), why, failed=outcome == "failed")


@task_run("stop group", attempt=lambda controller: controller.attempt.number)
def stop_group(controller: Controller) -> None:
    controller.run_while(Draining)
    controller.end_attempt()


@task_run("decide", attempt=lambda run, *_: len(run.attempts))
def decide(
    run: Run, policy: FailurePolicy, budgets: Failure, reporter: Reporter, cancel: Cancel
) -> Ended | None:
    """Return how the run ends, or None if another attempt follows. Any back-off is waited out."""
    ended = run.attempts[-1]
    if ended.outcome == "finished":
        if run.parent and run.step == run.parent.step > 0:
            reporter.warn(
                f"The run took no step: it goes on from step {run.step} of {run.parent.source}, "
                "so its total must be higher than that."
            )
        return Ended(status=Status.FINISHED)
    if ended.error and ended.error.kind == "bug":
        return Ended(status=Status.CRASHED, error=ended.error)
    cancel.check()
    # A callback may have raised in response to this error. Only warn of that, or it would fail the
    # next attempt.
    if ended.error:
        reporter.warn_of_callback_error()
    match policy.decide(run, budgets, random.Random().random()):
        case GiveUp(reason, cause):
            reporter.say(f"Giving up: {reason}.")
            mark("Gave up", reason)
            is_unasked = reason == restarts.WHY_NOT
            error = ended.error or Error("Preempted", (is_unasked and ended.note) or reason, "lost")
            message = f"{cause} {error.message}".lstrip()
            if is_unasked:
                message += f"\nThe run is not started again: {reason}.\n{restarts.how_to_ask(run)}"
            return Ended(status=Status.ERRORED, error=replace(error, message=message))
        case Retry(delay_s, reason):
            if ended.outcome != "resized":
                when = f"in {delay_s:.1f} s" if delay_s else "at once"
                reporter.say(f"Retrying {when}: {reason}.")
            mark("Retry", reason)
            if delay_s:
                reporter.wait_for(f"the back-off of {delay_s:.0f} s before the next attempt")
                cancel.sleep(delay_s)
            return None
