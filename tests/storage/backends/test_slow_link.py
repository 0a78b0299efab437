"""Bytes that move are progress, and a request on which none move is dropped."""

import random

import psutil
import pytest

from relight.errors import StorageError
from relight.storage import transfer
from relight.storage.runlog.heartbeat import Heartbeat, read_beat
from relight.storage.threads import spawn
from tests.storage.owners import LONG_S, finish, own
from tests.waiting import until

pytestmark = pytest.mark.parametrize("server", ["moto"], indirect=True)  # the link is the subject

MIB = 2**20
TIMEOUT_S = 1


def sockets_that_may_send(port):
    """From the system's list, since a closed socket that still has bytes belongs to no process.

    That also keeps finished ones for a minute, even those to an earlier server on the same port.
    """
    finished = psutil.CONN_FIN_WAIT2, psutil.CONN_TIME_WAIT
    listed = psutil.net_connections()
    return [each for each in listed if each.raddr[1:] == (port,) and each.status not in finished]


def test_requests_that_share_a_link_outlast_the_timeout(s3, proxy, tmp_path):
    # Each file is less than the kernel takes at once, so only the socket shows that it moves.
    data = {name: random.Random(name).randbytes(2 * MIB) for name in "abcd"}
    views = {name: memoryview(content) for name, content in data.items()}
    files = [transfer.describe(name, view) for name, view in views.items()]
    log, impatient = own(s3, lease_s=LONG_S), s3.within(TIMEOUT_S)
    link = proxy.inject("throttle", bytes_per_s=4 * MIB)

    uploading = spawn(lambda: transfer.upload(impatient, "c", views))
    until(lambda: link.carried_bytes > MIB)
    with Heartbeat(log):
        until(lambda: read_beat(log.store, log.term))
        finish(log)
    uploading.result()
    transfer.download(impatient, "c", files, tmp_path)

    assert link.carried_bytes / 2 / link.bytes_per_s >= 2 * TIMEOUT_S
    assert {name: (tmp_path / name).read_bytes() for name in data} == data


@pytest.mark.parametrize("method", ["PUT", "GET"])
def test_a_request_that_stalls_midway_fails_and_leaves_no_socket(s3, proxy, large, method):
    s3.write("file", large)
    impatient = s3.within(0.5)
    link = proxy.inject("throttle", bytes_per_s=2 * MIB)
    call = {"PUT": lambda: impatient.write("file", large), "GET": lambda: impatient.read("file")}
    running = spawn(call[method])
    until(lambda: link.carried_bytes)
    link.bytes_per_s = 0
    with pytest.raises(StorageError, match=r"file within 0\.5 s: no answer"):
        running.result()
    port = int(proxy.endpoint.rpartition(":")[2])
    until(lambda: not sockets_that_may_send(port), timeout_s=10)


def test_a_slow_request_that_stalls_after_the_timeout_is_tried_again(s3, proxy):
    s3.probe()
    link = proxy.inject("throttle", bytes_per_s=2 * MIB, times=1)
    writing = spawn(lambda: s3.within(TIMEOUT_S).write("file", bytes(5 * MIB)))
    until(lambda: link.carried_bytes > 1.1 * TIMEOUT_S * link.bytes_per_s or writing.done())
    link.bytes_per_s = 0
    writing.result()
    assert TIMEOUT_S * 2 * MIB < link.carried_bytes < s3.sizes()["file"]


def test_an_abandoned_upload_stops_though_it_moves(s3, proxy, large):
    s3.probe()
    link = proxy.inject("throttle", bytes_per_s=MIB)
    store = s3.within(0.5).until(lambda: link.carried_bytes > 0)
    with pytest.raises(StorageError):
        store.write("file", large)
    assert 0 < link.carried_bytes < len(large)
