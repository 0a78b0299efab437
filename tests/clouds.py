"""Emulators of Google Cloud Storage and Azure Blob Storage on loopback."""

import base64
import logging
import os
import secrets
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import HTTPServer
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import httpx

from relight.runtime.cluster.connection import answers
from tests.s3 import free_port
from tests.waiting import until

AZURITE = os.environ.get("RELIGHT_TEST_AZURITE")
CLOUDS = ["gcs", "azure"] if AZURITE else ["gcs"]


@dataclass
class GcsServer:
    port: int = 0
    has_preconditions: bool = True
    refusals: list = field(default_factory=list)
    """The statuses with which it answers the next uploads."""
    protocol = "gs"

    @property
    def options(self):
        return {"endpoint_url": f"http://127.0.0.1:{self.port}", "token": "anon"}

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(6)}"
        httpx.post(f"http://127.0.0.1:{self.port}/storage/v1/b", json={"name": name})
        return f"gs://{name}"


@dataclass
class AzureServer:
    port: int = field(default_factory=free_port)
    key: str = field(default_factory=lambda: base64.b64encode(os.urandom(32)).decode())
    protocol = "az"

    @property
    def options(self):
        endpoint = f"http://127.0.0.1:{self.port}/account"
        return {
            "connection_string": "DefaultEndpointsProtocol=http;AccountName=account;"
            f"AccountKey={self.key};BlobEndpoint={endpoint}"
        }

    def new_bucket(self):
        from azure.storage.blob import BlobServiceClient

        name = f"bucket-{secrets.token_hex(6)}"
        with BlobServiceClient.from_connection_string(*self.options.values()) as client:
            client.create_container(name)
        return f"az://{name}"


def cloud_server(name):
    """The context manager for one of `CLOUDS`."""
    return {"gcs": gcs_server, "azure": azurite}[name]()


@contextmanager
def gcs_server():
    """The emulator lacks `ifGenerationMatch` and empty uploads, so both are added here."""
    from gcp_storage_emulator.server import Request, RequestHandler
    from gcp_storage_emulator.storage import Storage

    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # it logs each 404
    gcs, storage = GcsServer(), Storage(use_memory_fs=True)

    class Handler(RequestHandler):
        def do_POST(self):
            url = urlsplit(self.path)
            query, status = parse_qs(url.query), gcs.refusals.pop(0) if gcs.refusals else None
            if gcs.has_preconditions and query.get("ifGenerationMatch") == ["0"]:
                objects = storage.objects.get(url.path.split("/")[-2], {})
                status = status or (412 if query["name"][0] in objects else None)
            if status:
                self.rfile.read(int(self.headers["Content-Length"]))
                self.send_error(status)
            else:
                super().do_POST()

    class Server(HTTPServer):  # one request at a time, which makes the precondition atomic
        request_queue_size = 128

    body = Request.data.fget
    with (
        mock.patch.object(Request, "data", property(lambda request: body(request) or b"")),
        Server(("127.0.0.1", 0), lambda *request: Handler(storage, *request)) as server,
    ):
        gcs.port = server.server_port
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield gcs
        server.shutdown()


@contextmanager
def azurite():
    server = AzureServer()
    options = "--silent", "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [AZURITE, *options, "--blobHost=127.0.0.1", f"--blobPort={server.port}"],
            cwd=folder,
            env={**os.environ, "AZURITE_ACCOUNTS": f"account:{server.key}"},
            stdout=subprocess.DEVNULL,
        ) as process,
    ):
        try:
            until(lambda: answers("127.0.0.1", server.port, 1), "Azurite to start")
            yield server
        finally:
            process.kill()
