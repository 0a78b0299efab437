"""The flow `relight-sweep`, which runs the steps in `training` with trials in place of attempts."""

from relight.errors import JobError
from relight.flows.training import run_across_pauses, training_flow
from relight.job.model import Job
from relight.run.model import Run


@training_flow("relight-sweep")
def sweep(job: Job, run_id: str | None = None) -> Run:
    """Run the trials of the job's `sweep`, each as a run of its own, and rank them.

    Args:
        job: What to train, with a `sweep` section that says what to vary.
        run_id: Start the sweep with this id, or resume it if it exists. Default: a new id.
    """
    if not job.sweep:
        raise JobError("The job has no sweep. Add a `sweep` section, with a metric and a space.")
    run: Run = run_across_pauses(job, "sweep", None)
    return run
