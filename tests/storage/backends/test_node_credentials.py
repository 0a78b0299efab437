"""Whose AWS keys a worker ends up with: its node's, or the controller's."""

import os
from unittest import mock

import pytest
from botocore.session import Session

from relight.job.model import Job
from relight.runtime.protocol import environment
from relight.runtime.protocol.messages import Prepare
from tests.s3 import role_server

BARE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
CONTROLLER = {"AWS_ACCESS_KEY_ID": "controller", "AWS_SECRET_ACCESS_KEY": "controller's secret"}
NODE = {"AWS_ACCESS_KEY_ID": "node", "AWS_SECRET_ACCESS_KEY": "hush", "AWS_SESSION_TOKEN": "node's"}


@pytest.fixture(scope="module")
def role():
    with role_server("role") as env:
        yield env


def adopted(node, storage="/runs", endpoint="", **fields):
    """The keys that the standard chain finds in the worker, and the values that it hides."""
    job = Job(entrypoint="train:train", storage=storage, **fields)
    controller = {**BARE, **CONTROLLER, "AWS_ENDPOINT_URL": endpoint}
    with mock.patch.dict(os.environ, controller, clear=True):
        prepared = Prepare(
            job, "run", 0, "", environment.environment(job), environment.secrets(job), None
        )
    assert prepared.env.items() >= CONTROLLER.items()
    with mock.patch.dict(os.environ, {**BARE, **node}, clear=True):
        hidden = environment.adopt(prepared).secrets
        return Session().get_credentials().get_frozen_credentials(), hidden


def test_a_node_without_credentials_gets_the_controller_s():
    assert adopted({})[0].access_key == "controller"


def test_an_instance_keeps_its_role_though_the_controller_asks_no_metadata_service():
    with role_server("instance", of="instance") as node:
        assert adopted(node)[0].access_key == "instance"


def test_a_node_s_own_keys_stay_and_are_hidden_too():
    keys, hidden = adopted(NODE)
    assert keys[:3] == tuple(NODE.values())
    assert set(hidden) == {"controller's secret", "hush", "node's"}


@pytest.mark.parametrize(
    "fields",
    [{"secrets": list(CONTROLLER)}, {"storage_options": {"key": "${AWS_ACCESS_KEY_ID}"}}],
)
def test_keys_that_the_job_names_win_and_take_no_token_from_the_node(role, fields):
    assert adopted({**role, **NODE}, **fields)[0][:3] == (*CONTROLLER.values(), None)


@pytest.mark.parametrize("server", ["moto"], indirect=True)  # it takes any keys
def test_a_node_s_role_stays_unless_the_bucket_refuses_it(server, proxy, role):
    url = server.new_bucket()
    assert (adopted(role, url, proxy.endpoint)[0].access_key, proxy.keys) == ("role", {"role"})
    denial = proxy.inject("403", method="PUT", key="role")
    assert (adopted(role, url, proxy.endpoint)[0].access_key, denial.fired) == ("controller", 1)
