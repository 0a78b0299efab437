"""A submitted run says what it waits for, and ends if it can never start."""

import json
import socket
import uuid
from types import SimpleNamespace

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

import relight
from relight import bounds
from relight.cli.commands import reading
from relight.cli.options import Storage
from relight.flows import recover
from relight.flows.starting import submitting
from relight.flows.starting.submitting import submit
from relight.run.model import Submission
from relight.storage.store import Store

pytestmark = pytest.mark.no_ray


class Submitted:
    """A run that was submitted to a deployment for which nothing is up."""

    def __init__(self, folder, server, capsys, **deployment):
        self.server, self.capsys = server, capsys
        self.name, self.storage, self.said = uuid.uuid4().hex, str(folder / "runs"), []
        flow = server.post("flows/", name="relight-train")
        made = server.post("deployments/", name=self.name, flow_id=flow["id"], **deployment)
        self.deployment = made["id"]
        (folder / "train.py").write_text("def train(): pass")
        job = relight.Job(entrypoint="train.py:train", name=self.name, storage=self.storage)
        submit(job.anchored(folder), self.name, say=self.said.append)
        self.flow_run = server.flow_runs(self.name)[0]["id"]

    def set_state(self, kind):
        self.server.post(f"flow_runs/{self.flow_run}/set_state", state={"type": kind}, force=True)

    def show(self):
        reading.show(self.name, json=True, storage=Storage(self.storage))
        return json.loads(self.capsys.readouterr().out)


@pytest.fixture
def submitted(tmp_path, prefect_server, capsys):
    with temporary_settings({PREFECT_API_URL: prefect_server.url}):
        yield lambda **fields: Submitted(tmp_path, prefect_server, capsys, **fields)


def test_it_says_that_no_runner_is_up_and_keeps_waiting(submitted, monkeypatch):
    run = submitted()
    what = f"a runner, since nothing serves {run.name}. Start `relight serve`"
    assert relight.read_run(run.storage, run.name).waiting_for == what
    assert run.said == [f"The run waits for {what}."]

    monkeypatch.setattr(bounds, "UNCLAIMED_S", -1)
    assert (run.show()["status"], run.show()["waiting_for"]) == ("PENDING", what)
    assert relight.cancel(run.storage, run.name).waiting_for is None


def test_it_says_that_no_worker_is_up_until_one_is(submitted, prefect_server):
    pool = prefect_server.post("work_pools/", name=uuid.uuid4().hex, type="process")["name"]
    run = submitted(work_pool_name=pool)
    assert f"none is up in the work pool {pool}" in run.show()["waiting_for"]

    prefect_server.post(f"work_pools/{pool}/workers/heartbeat", name="worker")
    assert run.show()["waiting_for"] == "its flow run to start"


@pytest.mark.parametrize("what", ["flow_run", "deployment"])
def test_show_ends_it_once_its_flow_run_or_deployment_is_deleted(submitted, prefect_server, what):
    run = submitted()
    prefect_server.delete(f"{what}s/{getattr(run, what)}")
    shown = run.show()
    assert (shown["status"], shown["waiting_for"]) == ("ERRORED", None)
    assert "was deleted" in shown["error"]["message"]


def test_recovery_ends_it_too(submitted, prefect_server):
    run = submitted()
    prefect_server.delete(f"flow_runs/{run.flow_run}")
    recover([run.storage])
    assert relight.read_run(run.storage, run.name).error.message == "its flow run was deleted"


def test_following_it_says_what_it_waits_for_and_ends_with_it(submitted, monkeypatch, capsys):
    run = submitted()
    delete = lambda seconds: run.server.delete(f"flow_runs/{run.flow_run}")  # noqa: E731
    monkeypatch.setattr(reading, "time", SimpleNamespace(sleep=delete))
    reading.print_lines(Store(run.storage), run.name, follow=True)
    assert capsys.readouterr().err.startswith("Waiting for a runner")
    assert run.show()["status"] == "ERRORED"


@pytest.mark.parametrize("state", ["PENDING", "RUNNING"])
def test_it_ends_if_what_took_its_flow_run_has_died(submitted, monkeypatch, state):
    run = submitted()
    run.set_state(state)
    assert run.show()["status"] == "PENDING"
    monkeypatch.setattr(bounds, "UNCLAIMED_S", -1)
    assert run.show()["error"]["type"] == "NotStarted"


def test_a_server_that_it_was_not_submitted_to_leaves_it_alone(submitted, monkeypatch):
    with monkeypatch.context() as patch:
        elsewhere = {"flow_id": str(uuid.uuid4())}
        patch.setattr(submitting, "Submission", lambda **fields: Submission(**fields | elsewhere))
        run = submitted()
    run.server.delete(f"flow_runs/{run.flow_run}")
    assert run.show()["status"] == "PENDING"


def test_it_is_shown_while_the_server_is_down(submitted):
    run = submitted()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/api"
        with temporary_settings({PREFECT_API_URL: url}):
            assert run.show()["waiting_for"].startswith("a runner")
