import json
import math
import os
import queue
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relight.errors import RelightError
from relight.runtime.protocol.messages import NoticesUnreadable
from relight.runtime.worker import clouds, notices

DEADLINE = 1_893_456_000  # 2030-01-01
PATIENCE_S = 20


def azure_event(id, type, machine):
    when = "Tue, 01 Jan 2030 00:00:00 GMT" if id == "ours" else ""
    return {"EventId": id, "EventType": type, "Resources": [machine], "NotBefore": when}


AZURE_EVENTS = [
    azure_event("a neighbour's", "Preempt", "vm_2"),
    azure_event("harmless", "Freeze", "vm_1"),
    azure_event("ours", "Preempt", "vm_1"),
]
SERVICES = {
    "aws": {
        "PUT /latest/api/token": ("X-aws-ec2-metadata-token-ttl-seconds", "60", "a-token"),
        "GET /latest/meta-data/spot/instance-action": (
            "X-aws-ec2-metadata-token",
            "a-token",
            '{"action": "terminate", "time": "2030-01-01T00:00:00Z"}',
        ),
    },
    "gcp": {"GET /computeMetadata/v1/instance/preempted": ("Metadata-Flavor", "Google", "TRUE")},
    "azure": {
        "GET /metadata/instance/compute/name": ("Metadata", "true", "vm_1"),
        "GET /metadata/scheduledevents": ("Metadata", "true", json.dumps({"Events": AZURE_EVENTS})),
    },
}


class Cloud(BaseHTTPRequestHandler):
    """Answers as the server's cloud does, after a dropped call, an error and a flood."""

    def do_GET(self):
        route = f"{self.command} {self.path.partition('?')[0]}"
        header, value, body = SERVICES[self.server.cloud][route]
        status = 200 if self.headers[header] == value else 401
        self.server.requests.put(route)
        if self.server.troubles:
            status, body = self.server.troubles.pop()
        if status:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    do_PUT = do_GET

    def log_message(self, *_):
        return


@pytest.fixture
def watching(tmp_path, monkeypatch):
    """Starts a watcher, always with a mock's address, and returns what it delivers."""
    monkeypatch.setenv("RELIGHT_NOTICE_DIR", str(tmp_path))
    monkeypatch.setattr("relight.bounds.CLOUD_NOTICE_POLL_S", 0.01)
    monkeypatch.setattr("relight.bounds.FILE_NOTICE_POLL_S", 0.01)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Cloud)
    server.requests = queue.Queue()
    server.troubles = [(200, "x" * 300_000), (500, "TRUE"), (None, "")]
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    stops = []

    def start(cloud="none", joined_at=0):
        server.cloud, delivered = cloud, queue.Queue()
        url = f"http://127.0.0.1:{server.server_port}"
        stops.append(notices.watch(cloud, url, joined_at, delivered.put))
        return delivered

    start.requests, start.troubles = server.requests, server.troubles
    yield start
    for stop in stops:
        stop()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("cloud", SERVICES)
def test_a_clouds_notice_arrives_once_despite_errors(cloud, watching, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "unusable://proxy")
    before = time.time()
    delivered = watching(cloud)
    notice = delivered.get(timeout=PATIENCE_S)
    assert notice.source == cloud
    if cloud == "gcp":
        assert 30 - (time.time() - before) <= notice.within_s <= 30
    else:
        assert DEADLINE - time.time() <= notice.within_s <= DEADLINE - before
    for _ in range(watching.requests.qsize() + 6):
        watching.requests.get(timeout=PATIENCE_S)
    assert delivered.empty()


@pytest.mark.parametrize("status", [401, None])
def test_a_service_that_keeps_refusing_or_hanging_up_is_reported_once(status, watching):
    watching.troubles[:] = [(status, "")] * 40
    delivered = watching("aws")
    assert isinstance(delivered.get(timeout=PATIENCE_S), NoticesUnreadable)
    assert delivered.get(timeout=PATIENCE_S).source == "aws"


def test_no_eviction_on_aws_is_no_failure(watching):
    watching.troubles[:] = [(404, "")] * 40
    assert watching("aws").get(timeout=PATIENCE_S).source == "aws"


def test_host_maintenance_on_gcp_is_a_notice_and_a_live_migration_is_not(watching, monkeypatch):
    key, header = "GET /computeMetadata/v1/instance/", ("Metadata-Flavor", "Google")
    answers = {"preempted": "FALSE", "maintenance-event": "TERMINATE_ON_HOST_MAINTENANCE"}
    monkeypatch.setitem(SERVICES, "gcp", {key + k: (*header, v) for k, v in answers.items()})
    assert watching("gcp").get(timeout=PATIENCE_S).within_s > 60
    assert not clouds.parse_gcp("MIGRATE_ON_HOST_MAINTENANCE", 0)


def test_each_announcement_arrives_once_and_no_cloud_is_asked(watching):
    delivered = watching()
    for within_s in (30, 5):
        before = time.time()
        notices.announce(within_s)
        notice = delivered.get(timeout=PATIENCE_S)
        assert notice.source == "relight drain"
        assert within_s - (time.time() - before) <= notice.within_s <= within_s
    assert watching.requests.empty()


def test_a_host_that_came_back_ignores_its_old_notice(watching):
    notices.announce(60)
    assert notices._announced(joined_at=0)
    assert not notices._announced(joined_at=time.time() + 1)


def test_a_notice_long_past_its_deadline_is_ignored(watching):
    notices.announce(-31)
    assert not notices._announced(joined_at=0)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"at": 1, "deadline": NaN}', "[" * 5000, "\0"])
def test_a_garbled_notice_file_is_ignored(text, watching, tmp_path):
    (tmp_path / f"relight-notice-{os.getuid()}.json").write_text(text)
    assert not notices._announced(joined_at=0)


def test_a_notice_file_that_another_user_owns_is_ignored(watching, monkeypatch):
    another = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: another)
    notices.announce(30)
    assert not notices._announced(joined_at=0)


def test_a_missing_notice_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("RELIGHT_NOTICE_DIR", str(tmp_path / "absent"))
    with pytest.raises(RelightError, match="absent"):
        notices.announce(30)


words = st.sampled_from(["Preempt", "terminate", "vm", "9999-12-31T23:59:59-23:00", "1 Jan 0 0:0"])
values = st.recursive(st.none() | st.floats() | st.text() | words, st.lists, max_leaves=3)
events = st.fixed_dictionaries(
    {"EventType": st.just("Preempt"), "Resources": st.just(["vm"]) | values, "NotBefore": values}
)
replies = st.fixed_dictionaries(
    {"action": st.just("stop") | values, "time": values, "Events": st.lists(events) | values}
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text() | (replies | values).map(json.dumps))
def test_no_reply_breaks_a_parser(reply):
    found = (
        clouds.parse_aws(reply, 0) | clouds.parse_gcp(reply, 0) | clouds.parse_azure(reply, "vm", 0)
    )
    assert all(map(math.isfinite, found.values()))
