"""Keeps two projects in one storage from sharing a promoted model by accident.

A model is named after its job, and a job by default after its entry point, so every train.py would
retrain the model `train`. Only default names are checked: a name that somebody has chosen is taken
to be shared on purpose.
"""

from pathlib import Path

from relight.errors import Refused
from relight.job.model import Job
from relight.job.project import project_of
from relight.run.model import ModelInfo
from relight.storage import models
from relight.storage.store import Store


def own_model(storage: Store, job: Job) -> ModelInfo | None:
    """Return the promoted model with the job's name, unless it belongs to another project."""
    model = models.read_model(storage, job.name)
    return None if model and _belongs_to_another_project(model, job) else model


def check_may_retrain(storage: Store, job: Job) -> None:
    """Raise `Refused` if the model with the job's name belongs to another project."""
    model = models.read_model(storage, job.name)
    if model and _belongs_to_another_project(model, job):
        raise Refused(
            f"The model {job.name} in {storage.url} belongs to another project, {model.project}. "
            "Set `name` in the job, or with --set name=NAME. If the two are one project, run the "
            "job once and `relight promote` that run."
        )


def _belongs_to_another_project(model: ModelInfo, job: Job) -> bool:
    has_default_name = job.name == Job(entrypoint=job.entrypoint).name
    if not has_default_name or model.project is None or model.project == project_of(dict(job)):
        return False
    if "://" in job.storage:
        return True
    # A different path does not always mean another project. A storage inside the working folder is
    # copied along with the project, and a project whose old path is gone has probably moved.
    is_inside = Path(job.storage).is_relative_to(job.working_dir or "")
    return not is_inside and Path(model.project).exists()
