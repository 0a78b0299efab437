"""What is particular to GCS and Azure. The `storage` fixture holds both to the contract."""

import dataclasses
import time
import traceback

import pytest

from relight.errors import Refused, StorageError
from relight.storage import store
from relight.storage.store import Store
from tests.clouds import AZURITE, CLOUDS, AzureServer, gcs_server
from tests.s3 import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def gcs():
    with gcs_server() as server:
        yield server


@pytest.mark.parametrize("cloud", CLOUDS)
def test_a_mistyped_bucket_is_refused_and_not_made(cloud, started):
    server = started(cloud)
    for _ in range(2):
        with pytest.raises(Refused, match=r"there is no (bucket|container) 'mistyped'"):
            Store(f"{server.protocol}://mistyped/runs", server.options).probe()


@pytest.mark.parametrize("cloud", CLOUDS)
def test_an_unreachable_service_is_tried_until_the_deadline(cloud, started):
    nobody = dataclasses.replace(started(cloud), port=free_port())
    with pytest.raises(StorageError, match="within 1 s"):
        Store(f"{nobody.protocol}://bucket", nobody.options, timeout_s=1).write("file", b"")


@pytest.mark.parametrize(("url", "extra"), [("gs://bucket", "gcs"), ("abfs://container", "azure")])
def test_a_missing_extra_is_named(url, extra, monkeypatch):
    monkeypatch.setattr(store, "find_spec", lambda package: None)
    with pytest.raises(Refused, match=rf"pip install 'relight\[{extra}\]'"):
        Store(url)


def test_a_gcs_that_ignores_the_precondition_is_refused(gcs):
    gcs.has_preconditions = False
    with pytest.raises(Refused, match="gs storage has no atomic create-if-absent"):
        Store(gcs.new_bucket(), gcs.options).probe()


def test_throttling_passes_and_a_denial_is_final(gcs):
    bucket = Store(gcs.new_bucket(), gcs.options)
    gcs.refusals += [429, 503, 500]
    bucket.write("file", b"data")
    assert (bucket.read("file"), gcs.refusals) == (b"data", [])

    gcs.refusals += [403, 403]
    with pytest.raises(StorageError, match=r"access denied.*Storage Object User"):
        bucket.write("other", b"")
    assert gcs.refusals == [403]


def test_gcs_gets_one_write_a_second_to_a_name(gcs):
    bucket, began = Store(gcs.new_bucket(), gcs.options), time.monotonic()
    for beat in range(3):
        bucket.renew("lease", bytes([beat]))
    assert time.monotonic() - began >= 2


if AZURITE:

    def test_a_wrong_azure_key_is_refused_and_not_shown(started):
        wrong = AzureServer(started("azure").port)
        with pytest.raises(Refused, match="access denied") as refusal:
            Store(started("azure").new_bucket(), wrong.options).probe()
        assert wrong.key not in "".join(traceback.format_exception(refusal.value, limit=0))


def test_a_delete_that_is_retried_does_not_start_again_from_its_first_file(gcs, monkeypatch):
    from relight.storage.backends.gcs import GCS

    asked, failures = [], [TimeoutError()]

    def request(backend, method, url, *_, **__):
        asked.append(name := url.rpartition("/")[2])
        if name == "999" and failures:
            raise failures.pop()

    bucket = Store(gcs.new_bucket(), gcs.options)
    monkeypatch.setattr(GCS, "_request", request)
    bucket.remove(map(str, range(1000)))
    assert (asked.count("0"), asked.count("999")) == (1, 2)
