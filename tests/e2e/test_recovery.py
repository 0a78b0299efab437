"""What `relight-recover` does when the flow run that should resume a run never gets to."""

import uuid

import pytest

from relight.flows import recover
from relight.run.records import Claimed
from relight.storage.runlog import lease
from relight.storage.store import Store
from relight.tasks import recovery
from relight.tasks.recovery import MAX_FALSE_STARTS

pytestmark = pytest.mark.no_ray


@pytest.fixture
def orphan(project, prefect_server):
    """A run whose owner is gone, and a deployment that nothing serves."""
    job = project.job("def train(): pass", name=project.run_id)
    owner = lease.this_process(flow="train", flow_run_id=str(uuid.uuid4()), lease_s=0.1)
    claimed = Claimed(owner=owner, job=job.model_dump(mode="json"))
    lease.claim(Store(project.storage), project.run_id, lambda run: claimed)
    flow = prefect_server.post("flows/", name="relight-train")
    prefect_server.post("deployments/", name=project.run_id, flow_id=flow["id"])
    project.until(lambda run: run.status == "CRASHED")
    return project


def end_the_waiting_flow_run(server, run_id, state):
    [waiting] = [run for run in server.flow_runs(run_id) if run["state_type"] == "SCHEDULED"]
    server.post(f"flow_runs/{waiting['id']}/set_state", state={"type": state}, force=True)


@pytest.mark.slow
def test_a_resume_that_dies_before_its_claim_is_scheduled_again_a_few_times(orphan, prefect_server):
    for _ in range(MAX_FALSE_STARTS):
        assert orphan.run_id in recover([orphan.storage])
        end_the_waiting_flow_run(prefect_server, orphan.run_id, "CRASHED")

    assert orphan.run_id not in recover([orphan.storage])
    assert len(prefect_server.flow_runs(orphan.run_id)) == MAX_FALSE_STARTS


def test_a_resume_that_a_person_cancels_stays_cancelled(orphan, prefect_server):
    assert orphan.run_id in recover([orphan.storage])
    end_the_waiting_flow_run(prefect_server, orphan.run_id, "CANCELLED")

    assert orphan.run_id not in recover([orphan.storage])
    assert len(prefect_server.flow_runs(orphan.run_id)) == 1


def test_storages_are_found_beyond_the_first_page_of_flow_runs(
    project, prefect_server, monkeypatch
):
    monkeypatch.setattr(recovery, "PAGE", 2)
    flow = prefect_server.post("flows/", name="relight-train")["id"]
    storages = {f"{project.storage}-{number}" for number in range(5)}
    running = {"flow_id": flow, "state": {"type": "RUNNING"}}
    made = [
        prefect_server.post("flow_runs/", parameters={"job": {"storage": storage}}, **running)
        for storage in storages
    ]
    try:
        assert recovery.find_storages.fn().keys() >= storages
    finally:
        for flow_run in made:
            prefect_server.post(f"flow_runs/{flow_run['id']}/set_state", state={"type": "FAILED"})
