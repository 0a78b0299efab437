import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from aiobotocore.session import AioSession

from relight.storage import transfer
from relight.storage.store import Store
from tests.clouds import CLOUDS, cloud_server
from tests.s3 import SERVERS, FaultProxy, S3Server, s3_server


@pytest.fixture(scope="package")
def started() -> Iterator[Callable[[str], S3Server]]:
    with ExitStack() as stack:

        @cache
        def start(name):
            return stack.enter_context((cloud_server if name in CLOUDS else s3_server)(name))

        yield start


@pytest.fixture(scope="package")
def session() -> AioSession:
    """Shared, since each new one loads botocore's service models again."""
    return AioSession()


def backends(*names):
    """`make test` installs only moto, so a test on any other server is among the slow ones."""
    quick = ("disk", "moto")
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture(params=backends("disk", *SERVERS, *CLOUDS))
def place(request, started, tmp_path: Path) -> tuple[str, dict]:
    """The URL and the options of an empty storage, on each backend."""
    if request.param == "disk":
        return str(tmp_path / "storage"), {}
    server = started(request.param)
    return f"{server.new_bucket()}/team/runs", server.options


@pytest.fixture
def storage(place, session) -> Store:
    url, options = place
    return Store(url, {**options, "session": session} if url.startswith("s3://") else options)


@pytest.fixture
def disk(tmp_path: Path) -> Store:
    return Store(tmp_path / "storage")


@pytest.fixture(params=backends(*SERVERS))
def server(request, started) -> S3Server:
    return started(request.param)


@pytest.fixture
def proxy(server) -> Iterator[FaultProxy]:
    with FaultProxy(server) as proxy:
        yield proxy


@pytest.fixture
def s3(server, proxy, session) -> Store:
    """A bucket, reached through the proxy."""
    return Store(server.new_bucket(), {**proxy.options, "session": session})


@pytest.fixture(scope="package")
def large() -> bytes:
    """Enough for two parts, none of which looks like another."""
    return random.Random(0).randbytes(transfer.PART_BYTES + 12_345)
