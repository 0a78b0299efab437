"""One Ray cluster and one Prefect server, shared by every test that runs a job."""

import atexit
import os
import shutil
import tempfile

import pytest

from tests.isolation import isolate

HOME = tempfile.mkdtemp(prefix="rl-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
isolate(HOME)
os.environ.update(
    OMP_NUM_THREADS="1",  # on a busy machine, torch's threads spin while they wait for each other
    RAY_enable_worker_prestart="0",
    RAY_prestart_worker_first_driver="0",
    PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS="2",
    PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL="1",
)
ENVIRONMENT = dict(os.environ)
"""What a node has, whatever a test sets later."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keep the tests that start Ray or Prefect in one process, so that only one runs at a time."""
    for item in items:
        is_real = "project" in item.fixturenames and not item.get_closest_marker("plain")
        shares = is_real or {"cluster", "prefect_server"} & set(item.fixturenames)
        if shares or item.get_closest_marker("starts_ray"):
            item.add_marker(pytest.mark.xdist_group("servers"))


@pytest.fixture(scope="session")
def templates():
    from tests.plain import warm

    with warm.templates(HOME):
        yield


@pytest.fixture
def warm_workers(templates, monkeypatch):
    """Have `plain_cluster` start its workers with their libraries already imported."""
    monkeypatch.setattr("tests.plain_cluster.STARTS_WARM", True)


@pytest.fixture(scope="session")
def plain_head(templates):
    from tests.plain import without_ray

    return without_ray.listen(), ENVIRONMENT


@pytest.fixture(scope="session")
def cluster():
    import ray

    from tests.ray_cluster import RayCluster

    with RayCluster(num_cpus=8) as started:
        ray.init(started.address, log_to_driver=False, logging_level="ERROR")
        yield started
        ray.shutdown()


@pytest.fixture(scope="session")
def prefect_server():
    from tests.prefect_server import PrefectServer

    with PrefectServer() as server:
        yield server


@pytest.fixture
def project(request):
    """A user's folder. Its jobs use the shared cluster and server, unless the test is `plain`."""
    is_plain = request.node.get_closest_marker("plain")
    return request.getfixturevalue("_plain_project" if is_plain else "_real_project")


@pytest.fixture
def _real_project(tmp_path, cluster, prefect_server):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from tests.project import Project

    with (
        temporary_settings({PREFECT_API_URL: prefect_server.url}),
        Project(tmp_path, cluster.address, prefect_server.url) as made,
    ):
        yield made
    cluster.remove_nodes()


@pytest.fixture
def _plain_project(tmp_path, plain_head, monkeypatch):
    from tests.plain import without_prefect, without_ray
    from tests.plain.project import PlainProject

    without_ray.install(monkeypatch, *plain_head)
    without_prefect.install(monkeypatch)
    with PlainProject(tmp_path, *plain_head) as made:
        yield made
