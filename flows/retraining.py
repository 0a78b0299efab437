"""The flow `relight-retrain`, which runs the steps in `training` and then promotes the model."""

from relight.flows.training import run_across_pauses, training_flow
from relight.job.model import Job
from relight.run.model import Run


@training_flow("relight-retrain")
def retrain(job: Job, run_id: str | None = None, from_step: int | None = None) -> Run | None:
    """Train, then promote the model if it beats the last. Skipped while another retraining runs.

    Args:
        job: What to train, and how. Its name is the model's name.
        run_id: Start the run with this id, or resume it if it exists. Default: a new id.
        from_step: Go back to the checkpoint at this step. Default: the newest.
    """
    run: Run | None = run_across_pauses(job, "retrain", from_step)
    return run
