"""One Ray cluster and one Prefect server, shared by every test that runs a job."""

import atexit
import os
import shutil
import tempfile

import pytest

# Before anything imports Ray or Prefect, which read these once.
HOME = tempfile.mkdtemp(prefix="rl-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("PREFECT_", "RELIGHT_STORAGE"))]:
    del os.environ[name]
os.environ.pop("RAY_ADDRESS", None)
os.environ.update(
    PREFECT_HOME=f"{HOME}/prefect",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    DO_NOT_TRACK="1",
    RAY_TMPDIR=HOME,
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_enable_worker_prestart="0",
    RAY_prestart_worker_first_driver="0",
    PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS="2",
    PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL="1",
    RELIGHT_NOTICE_DIR=HOME,
    AWS_EC2_METADATA_DISABLED="true",
)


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
def project(tmp_path, cluster, prefect_server):
    """A user's folder, from which jobs run on the shared cluster and server."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from tests.project import Project

    with (
        temporary_settings({PREFECT_API_URL: prefect_server.url}),
        Project(tmp_path, cluster.address, prefect_server.url) as made,
    ):
        yield made
    cluster.remove_nodes()
