import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from aiobotocore.session import AioSession

from relight.storage import transfer
from relight.storage.store import Store
from tests.s3 import SERVERS, FaultProxy, S3Server, s3_server


@pytest.fixture(scope="package")
def started() -> Iterator[Callable[[str], S3Server]]:
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(s3_server(name)))


@pytest.fixture(scope="package")
def session() -> AioSession:
    """Shared, since each new one loads botocore's service models again."""
    return AioSession()


@pytest.fixture(params=["disk", *SERVERS])
def place(request, started, tmp_path: Path) -> tuple[str, dict]:
    """The URL and the options of an empty storage, on each backend."""
    if request.param == "disk":
        return str(tmp_path / "storage"), {}
    server = started(request.param)
    return f"{server.new_bucket()}/team/runs", server.options


@pytest.fixture
def storage(place, session) -> Store:
    url, options = place
    return Store(url, {**options, "session": session})


@pytest.fixture
def disk(tmp_path: Path) -> Store:
    return Store(tmp_path / "storage")


@pytest.fixture(params=SERVERS)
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
