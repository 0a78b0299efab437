"""Keeps a program off the user's own Ray and Prefect, and off the network."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from relight.runtime.worker import reaper

ROOT = Path(__file__).parent.parent


def isolate(folder):
    """Call it before anything imports Ray or Prefect, which read these once."""
    for name in list(os.environ):
        if name.startswith(("PREFECT_", "RAY_", "RELIGHT_STORAGE")):
            del os.environ[name]
    os.environ.update(
        RAY_TMPDIR=folder,
        RELIGHT_NOTICE_DIR=folder,
        PREFECT_HOME=f"{folder}/prefect",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_USAGE_STATS_ENABLED="0",
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        DO_NOT_TRACK="1",
        AWS_EC2_METADATA_DISABLED="true",
    )


@contextmanager
def isolated():
    """The same for a whole program, whose files and processes are all gone afterwards."""
    reaper.adopt_orphans()
    # A short path, since Ray's sockets lie deep in it.
    with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp") as folder:
        isolate(folder)
        tempfile.tempdir = folder
        os.environ.update(
            TMPDIR=folder,
            PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            OMP_NUM_THREADS="1",
            GLOO_SOCKET_IFNAME="lo",
        )
        try:
            yield
        finally:
            reaper.kill_descendants()
