"""S3 servers on loopback, and a proxy that injects faults between them and relight."""

from __future__ import annotations

import http.client
import io
import json
import logging
import math
import os
import re
import secrets
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, Self
from urllib.parse import unquote

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

MINIO = os.environ.get("RELIGHT_TEST_MINIO")
SERVERS = ["moto", "minio"] if MINIO else ["moto"]


@dataclass(frozen=True)
class S3Server:
    port: int
    key: str = field(default_factory=lambda: f"key{secrets.token_hex(8)}")
    secret: str = field(default_factory=lambda: f"secret{secrets.token_hex(12)}")

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def options(self) -> dict[str, Any]:
        """For `storage_options`."""
        return {"endpoint_url": self.endpoint, "key": self.key, "secret": self.secret}

    @property
    def env(self) -> dict[str, str]:
        """For the standard credential chain."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @cache  # noqa: B019
    def client(self) -> Any:
        import boto3

        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            region_name="us-east-1",
        )

    def new_bucket(self) -> str:
        """Make a bucket, and return its URL."""
        name = f"bucket-{secrets.token_hex(6)}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"


def s3_server(name: str) -> Any:
    """The context manager for one of `SERVERS`."""
    return {"moto": moto_server, "minio": minio_server}[name]()


@contextmanager
def moto_server() -> Iterator[S3Server]:
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app, lock = create_backend_app("s3"), threading.Lock()

    def one_at_a_time(environ: Any, start_response: Any) -> Any:
        with lock:  # moto's conditional PUT checks and then writes
            return app(environ, start_response)

    server = make_server("127.0.0.1", 0, one_at_a_time, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield S3Server(server.server_port)
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def minio_server(binary: str | None = None) -> Iterator[S3Server]:
    if not (binary := binary or MINIO):
        raise RuntimeError("Set RELIGHT_TEST_MINIO to MinIO's binary (conda-forge: minio-server).")
    server = S3Server(free_port())
    with tempfile.TemporaryDirectory(prefix="relight-minio-") as folder:
        env = {
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "MINIO_ROOT_USER": server.key,
            "MINIO_ROOT_PASSWORD": server.secret,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = [binary, "server", "--quiet", "--address", f"127.0.0.1:{server.port}", "data"]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, cwd=folder, env=env, stdout=quiet, stderr=quiet) as process:
            try:
                deadline = time.monotonic() + 60
                while not _is_ready(server.port):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"MinIO did not start (exit code {process.poll()}).")
                    time.sleep(0.05)
                yield server
            finally:
                process.kill()


@contextmanager
def role_server(
    key: str, of: Literal["container", "instance"] = "container"
) -> Iterator[dict[str, str]]:
    """A mock of a role's endpoint. Yields the environment of a node that has the role."""
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    keys = {
        "AccessKeyId": key,
        "SecretAccessKey": "s",
        "Token": "t",
        "Expiration": "2999-01-01T00:00:00Z",
    }

    @Request.application
    def app(request: Request) -> Response:
        return Response(json.dumps(keys) if request.path.endswith("/role") else "role")

    server = make_server("127.0.0.1", 0, app, threaded=True)
    url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        if of == "container":
            yield {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/role"}
        else:
            yield {"AWS_EC2_METADATA_SERVICE_ENDPOINT": url, "AWS_EC2_METADATA_DISABLED": "false"}
    finally:
        server.shutdown()
        server.server_close()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_ready(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


FaultKind = Literal[
    "503", "403", "refuse", "lost_reply", "hang", "slow", "throttle", "unconditional"
]
TURN_S = 0.01
"""How long one request has a throttled link to itself."""


@dataclass
class Fault:
    kind: FaultKind
    method: str | None
    path: str
    times: int | None
    delay_s: float
    bytes_per_s: float = math.inf
    """May be changed meanwhile. At 0, requests stall where they are."""
    answer: tuple[int, str] = (400, "ExpiredToken")
    key: str | None = None
    fired: int = 0
    carried_bytes: int = 0
    lifted: threading.Event = field(default_factory=threading.Event)
    _link: threading.Lock = field(default_factory=threading.Lock)
    _free_at: float = 0

    def lift(self) -> None:
        """End the fault. Requests that hang in it are dropped, and never reach the server."""
        self.lifted.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.lift()

    def matches(self, method: str, path: str, key: str | None) -> bool:
        if self.lifted.is_set() or self.fired == self.times or self.key not in (None, key):
            return False
        return self.method in (None, method) and bool(re.search(self.path, path))

    def turns(self, size_bytes: int) -> Iterator[int]:
        """Split the bytes into pieces, and yield each size when the shared link has carried it."""
        while size_bytes and not self.lifted.is_set():
            if not (rate := self.bytes_per_s):
                self.lifted.wait(TURN_S)
                continue
            piece = math.ceil(min(size_bytes, rate * TURN_S))
            with self._link:
                self._free_at = due = max(self._free_at, time.monotonic()) + piece / rate
                self.carried_bytes += piece
            self.lifted.wait(due - time.monotonic())
            size_bytes -= piece
            yield piece
        yield size_bytes


class FaultProxy:
    """Stands in front of a server. Point relight at `options` or `env`.

    with FaultProxy(server) as proxy, proxy.inject("503", method="PUT", path="/log/") as fault:
        ...
        assert fault.fired
    """

    def __init__(self, upstream: S3Server) -> None:
        self.upstream = upstream
        self.requests: list[tuple[str, str]] = []
        """The method and the path, with its query, of every request so far."""
        self.keys: set[str | None] = set()
        """The access keys that have signed them."""
        self._faults: list[Fault] = []
        self._lock = threading.Lock()
        self._http = _Server(self)
        front = replace(upstream, port=self._http.server_port)
        self.endpoint, self.options, self.env = front.endpoint, front.options, front.env

    def __enter__(self) -> Self:
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.heal()
        self._http.shutdown()
        self._http.server_close()

    def inject(
        self,
        kind: FaultKind,
        *,
        method: str | None = None,
        path: str = "",
        times: int | None = None,
        delay_s: float = 0.5,
        bytes_per_s: float = math.inf,
        answer: tuple[int, str] = (400, "ExpiredToken"),
        key: str | None = None,
    ) -> Fault:
        """Spoil requests whose path and query match the pattern, `times` or until lifted.

        `lost_reply` lets the server act and then hangs up; `slow` waits `delay_s` first;
        `unconditional` drops `If-None-Match`, as some S3 look-alikes do; `throttle` shares
        `bytes_per_s` among the bodies of all its requests and replies; `refuse` gives the status
        and code in `answer`. With `key`, only requests signed with that access key match.
        """
        fault = Fault(kind, method, path, times, delay_s, bytes_per_s, answer, key)
        self._faults.append(fault)
        return fault

    def heal(self) -> None:
        for fault in self._faults:
            fault.lift()

    def admit(self, method: str, path: str, key: str | None) -> Fault | None:
        with self._lock:
            self.requests.append((method, path))
            self.keys.add(key)
            fault = next((f for f in self._faults if f.matches(method, path, key)), None)
            if fault:
                fault.fired += 1
            return fault


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, proxy: FaultProxy) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.proxy = proxy
        # Left to grow, this buffer would take in whole parts ahead of a throttle, as no link does.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError, http.client.HTTPException):  # clients hang up, and are killed
            super().handle()

    def relay(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        signed = re.search(r"Credential=([^/]+)/", self.headers.get("Authorization", ""))
        fault = self.server.proxy.admit(self.command, unquote(self.path), signed and signed[1])
        self.turns = fault.turns if fault and fault.kind == "throttle" else lambda size: [size]
        body = b"".join(map(self.rfile.read, self.turns(length)))
        if len(body) < length:
            raise ConnectionAbortedError
        match fault:
            case Fault(kind="refuse"):
                return self.refuse(*fault.answer)
            case Fault(kind="503"):
                return self.refuse(503, "ServiceUnavailable")
            case Fault(kind="403"):
                return self.refuse(403, "AccessDenied")
            case Fault(kind="hang"):
                fault.lifted.wait()
                raise ConnectionAbortedError
            case Fault(kind="lost_reply"):
                self.forward(body)
                raise ConnectionAbortedError
            case Fault(kind="slow"):
                fault.lifted.wait(fault.delay_s)
            case Fault(kind="unconditional"):
                del self.headers["If-None-Match"]
        return self.reply(*self.forward(body))

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = relay

    def forward(self, body: bytes) -> tuple[int, dict[str, str], bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self.server.proxy.upstream.port)
        try:
            # The Host header stays as the client signed it.
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            return response.status, dict(response.headers), response.read()
        finally:
            connection.close()

    def refuse(self, status: int, code: str) -> None:
        body = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>".encode()
        self.reply(status, {"Content-Type": "application/xml"}, body)

    def reply(self, status: int, headers: dict[str, str], body: bytes) -> None:
        headers = {name.lower(): value for name, value in headers.items()}
        if self.command == "HEAD":
            body = b""
        else:
            headers["content-length"] = str(len(body))
        self.send_response_only(status)
        for name in headers.keys() - {"connection", "transfer-encoding"}:
            self.send_header(name, headers[name])
        self.end_headers()
        left = io.BytesIO(body)
        for size in self.turns(len(body)):
            self.wfile.write(left.read(size))
