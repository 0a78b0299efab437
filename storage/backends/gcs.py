"""The backend for Google Cloud Storage.

gcsfs supplies the credentials, the endpoint and the options. Its requests are not used, since it
retries each one for half a minute, and hides the HTTP status of a refusal.
"""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import httpx
from gcsfs.core import GCSFileSystem
from google.auth.exceptions import TransportError

from relight import bounds
from relight.storage.backends.base import TRANSIENT_STATUSES, Bucket, Parts, prefix_of
from relight.storage.threads import each

RESUME_INCOMPLETE, UPLOAD_CANCELLED = 308, 499


class Rejected(Exception):
    """GCS answered with an error."""

    def __init__(self, reply: httpx.Response) -> None:
        self.status = reply.status_code
        super().__init__(f"HTTP {self.status}: {reply.text:.300}")


class GCS(Bucket):
    parts_in_order = True

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._fs = fs = GCSFileSystem(**options, skip_instance_cache=True)
        self._bucket, endpoint = bucket, fs.base.removesuffix("/storage/v1/")
        self._objects, self._uploads, self._downloads = (
            f"{endpoint}{service}/storage/v1/b/{quote(bucket, safe='')}/o"
            for service in ("", "/upload", "/download")
        )
        payer = fs.project if fs.requester_pays is True else fs.requester_pays
        self._billing = {"userProject": payer} if payer else {}
        # Connections are unlimited, so that renewing the lease never queues behind a transfer.
        self._client = httpx.Client(limits=httpx.Limits(max_connections=None))
        self._written_at: dict[str, float] = {}

    def read(self, path: str, offset: int, limit: int) -> bytes | None:
        url, span = f"{self._downloads}/{quote(path, safe='')}", f"{offset}-{offset + limit - 1}"
        reply = self._request("GET", url, {"alt": "media"}, {"Range": f"bytes={span}"}, (404, 416))
        if reply.status_code == 404 and "bucket does not exist" in reply.text:
            raise Rejected(reply)
        return {404: None, 416: b""}.get(reply.status_code, reply.content)

    def write(self, path: str, data: bytes, durable: bool) -> None:
        self._wait_to_rewrite(path)
        self._request("POST", self._uploads, {"uploadType": "media", "name": path}, data=data)
        self._written_at[path] = time.monotonic()

    def create(self, path: str, data: bytes) -> bool:
        query = {"uploadType": "media", "name": path, "ifGenerationMatch": "0"}
        return self._request("POST", self._uploads, query, expected=[412], data=data).is_success

    def begin(self, path: str, size_bytes: int) -> Parts:
        query, as_json = {"uploadType": "resumable", "name": path}, "application/json"
        begun = self._request("POST", self._uploads, query, {"Content-Type": as_json}, data=b"{}")
        session, last = begun.headers["Location"], (0, b"")

        def send(offset: int, data: bytes) -> None:
            """Send one part. A retry is safe, since GCS ignores bytes that it already has."""
            end = offset + len(data) - 1
            span = {"Content-Range": f"bytes {offset}-{end}/{size_bytes}"}
            reply = self._request("PUT", session, {}, span, [RESUME_INCOMPLETE], data)
            if not reply.is_success and reply.headers.get("Range") != f"bytes=0-{end}":
                raise ConnectionError("only some of a part has arrived")

        def put(number: int, offset: int, data: bytes) -> None:
            nonlocal last
            if offset + len(data) < size_bytes:
                send(offset, data)
            else:  # the last part makes the file appear, so it waits for `finish`
                last = offset, data

        def abort() -> None:
            self._request("DELETE", session, {}, expected=(UPLOAD_CANCELLED, 404, 410))

        return Parts(put, lambda: send(*last), abort)

    def names(self, folder: str, after: str) -> list[str]:
        prefix, found = prefix_of(folder), []
        for page in self._pages(prefix=prefix, delimiter="/", startOffset=prefix + after):
            found += [item["name"] for item in page.get("items", ())] + page.get("prefixes", [])
        return [name for key in found if (name := key.removeprefix(prefix).rstrip("/"))]

    def sizes(self, folder: str) -> dict[str, int]:
        prefix = prefix_of(folder)
        return {
            item["name"].removeprefix(prefix): int(item["size"])
            for page in self._pages(prefix=prefix)
            for item in page.get("items", ())
            if not item["name"].endswith("/")
        }

    def remove(self, paths: Sequence[str]) -> None:
        this_try = self._thread.this_try

        def delete(path: str) -> None:
            url = f"{self._objects}/{quote(path, safe='')}"
            self.bounded(lambda: self._request("DELETE", url, {}, expected=[404]), this_try)

        each(delete, paths, self.workers)

    def is_transient(self, error: Exception) -> bool:
        if isinstance(error, Rejected):
            return error.status in TRANSIENT_STATUSES
        is_network_error = isinstance(error, httpx.TransportError | TransportError)
        return is_network_error or super().is_transient(error)

    def explain(self, error: Exception) -> str:
        match error:
            case Rejected(status=404):
                return f"there is no bucket {self._bucket!r}. Check its name, or create it"
            case Rejected(status=401 | 403):
                return (
                    f"access denied (HTTP {error.status}). Check the credentials, and that they "
                    "have the role Storage Object User on this bucket"
                )
            case httpx.TransportError():
                return f"{super().explain(error)}. Check the network, and endpoint_url"
        return super().explain(error)

    def _wait_to_rewrite(self, path: str) -> None:
        """Sleep if the file was just written, as GCS allows one write a second to a name."""
        limit = time.monotonic() - bounds.GCS_REWRITE_S
        for name, written_at in self._written_at.copy().items():
            if written_at < limit:
                self._written_at.pop(name, None)
        time.sleep(max(self._written_at.get(path, limit) - limit, 0))

    def _pages(self, **query: str) -> Iterator[Any]:
        query["fields"] = "items(name,size),prefixes,nextPageToken"
        while True:
            yield (page := self._request("GET", self._objects, query).json())
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def _request(
        self,
        method: str,
        url: str,
        query: Mapping[str, str],
        headers: Mapping[str, str] | None = None,
        expected: Collection[int] = (),
        data: bytes | None = None,
    ) -> httpx.Response:
        """Send one request. Raise `Rejected` unless it succeeds or its status is `expected`."""
        signed = {"Content-Type": "application/octet-stream", **(headers or {})}
        self._fs.credentials.apply(signed)
        reply = self._client.request(
            method,
            httpx.URL(url).copy_merge_params({**query, **self._billing}),
            headers=signed,
            content=data and bytes(data),
            timeout=self._thread.this_try.limit_s,  # applies to each wait for more bytes
        )
        if not (reply.is_success or reply.status_code in expected):
            raise Rejected(reply)
        return reply
