"""Two projects that each have a train.py share neither deployments nor a promoted model."""

import shutil
import subprocess
import uuid

import psutil
import pytest
from prefect.client.schemas.responses import DeploymentResponse

import relight
from relight.errors import Refused
from relight.flows import runners
from relight.flows.starting.serving import _holder_of
from relight.storage import projects
from relight.storage.store import Store
from tests.storage.owners import finish, own, save


def job_in(folder, **fields):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").touch()
    return relight.Job(entrypoint="train.py:train", **fields).anchored(folder)


def deployment_of(job, **fields):
    parameters = {"job": job.model_dump(mode="json")}
    return DeploymentResponse(name=job.name, flow_id=uuid.uuid4(), parameters=parameters, **fields)


def test_another_projects_deployment_is_free_only_once_its_folder_is_gone(tmp_path):
    first, second = job_in(tmp_path / "a"), job_in(tmp_path / "b")
    assert _holder_of(deployment_of(first), first) is None
    assert _holder_of(deployment_of(first), second) == f"another project, {tmp_path}/a/train.py"

    shutil.rmtree(tmp_path / "a")
    assert _holder_of(deployment_of(first), second) is None
    assert _holder_of(deployment_of(first, status="READY"), second)  # served on another machine


def test_a_project_keeps_its_deployment_when_its_entry_file_changes(tmp_path):
    first = job_in(tmp_path, name="mine")
    second = first.model_copy(update={"entrypoint": f"{tmp_path}/train_v2.py:train"})
    assert _holder_of(deployment_of(first), second) is None


def test_a_work_pools_deployment_is_never_taken_over(tmp_path):
    job = job_in(tmp_path)
    assert _holder_of(deployment_of(job, work_pool_name="team"), job) == "the work pool team"


def test_a_job_is_served_again_as_soon_as_its_last_serve_is_dead(tmp_path):
    job = job_in(tmp_path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as serve:
        version = runners.version_of(psutil.Process(serve.pid))
        assert "still running" in _holder_of(deployment_of(job, version=version), job)
        assert _holder_of(deployment_of(job, version=f"{version}1"), job) is None  # an id reused
    assert _holder_of(deployment_of(job, version=version, status="READY"), job) is None


def promote_a_run_of(job, run_id="first"):
    storage = Store(job.storage)
    log = own(storage, run_id, **job.model_dump(mode="json", include={"name", "entrypoint"}))
    save(log, 1)
    finish(log)
    relight.promote(storage, run_id)
    return storage


def test_another_projects_model_is_neither_replaced_nor_a_baseline(tmp_path):
    first, second = (job_in(tmp_path / name, storage=str(tmp_path / "runs")) for name in "ab")
    storage = promote_a_run_of(first)

    projects.check_may_retrain(storage, first)
    with pytest.raises(Refused, match=r"another project, .*/a/train.py. Set `name`"):
        projects.check_may_retrain(storage, second)
    assert projects.own_model(storage, first).version == 1
    assert projects.own_model(storage, second) is None

    promote_a_run_of(second, "second")  # the way out, if the two are one project
    assert projects.own_model(storage, second).version == 2


def test_a_chosen_name_is_shared(tmp_path):
    fields = {"storage": str(tmp_path / "runs"), "name": "ours"}
    storage = promote_a_run_of(job_in(tmp_path / "a", **fields))
    assert projects.own_model(storage, job_in(tmp_path / "b", **fields)).version == 1


@pytest.mark.parametrize(("carry", "runs"), [(shutil.copytree, "runs"), (shutil.move, "../runs")])
def test_a_project_keeps_its_model_in_a_new_folder(tmp_path, carry, runs):
    promote_a_run_of(job_in(tmp_path / "a", storage=runs))
    carry(tmp_path / "a", tmp_path / "b")
    job = job_in(tmp_path / "b", storage=runs)
    assert projects.own_model(Store(job.storage), job).version == 1


@pytest.mark.plain
def test_the_second_project_may_train_but_not_retrain(project, tmp_path):
    first = project.run(project.job("def train(): save(1)"), retrain=True)
    project.folder, project.run_id = tmp_path / "another project", "second"
    project.folder.mkdir()
    job = project.job("def train(): note(has_baseline=relight.baseline() is not None)")

    with pytest.raises(Refused, match="Set `name`"):
        project.run(job, retrain=True)
    assert project.run(job).status == "FINISHED"

    assert [note["has_baseline"] for note in project.notes("has_baseline")] == [False]
    assert relight.read_model(project.storage, "train").run_id == first.run_id
