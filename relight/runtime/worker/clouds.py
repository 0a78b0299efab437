"""Reads the eviction notices of AWS, GCP and Azure from their metadata services.

`notices.py` polls `MetadataService.evictions` if the job names a cloud.
"""

import json
import time
from collections.abc import Callable, Hashable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from relight import bounds

STANDARD_URL = "http://169.254.169.254"
MAX_REPLY_BYTES = 1 << 18
SHORT_WARNING_S = 30
AWS_WARNING_S = 120
GCP_MAINTENANCE_S = 3600
"""GCP's warning for a machine with GPUs. Others get 60 s, but a run leaves at once either way."""

Evictions = dict[Hashable, float]
"""Deadlines in Unix time, each under a key that stays the same from one reply to the next."""


class MetadataService:
    def __init__(self, cloud: str, url: str | None) -> None:
        self._url = (url or STANDARD_URL).rstrip("/")
        self._machine = ""
        self.evictions = {"aws": self._aws, "gcp": self._gcp, "azure": self._azure}[cloud]
        # No proxy from the environment may stand between a machine and its own metadata.
        self._client = httpx.Client(
            trust_env=False,
            headers={"Accept-Encoding": "identity"},
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def _aws(self) -> Evictions:
        ttl = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
        try:
            token = self._ask("/latest/api/token", ttl, method="PUT")
        except httpx.HTTPError:  # In a container, AWS's hop limit may drop the reply.
            token = ""
        headers = {"X-aws-ec2-metadata-token": token} if token else {}
        reply = self._ask("/latest/meta-data/spot/instance-action", headers, may_be_absent=True)
        return parse_aws(reply, time.time())

    def _gcp(self) -> Evictions:
        def ask(key: str) -> Evictions:
            reply = self._ask(f"/computeMetadata/v1/instance/{key}", {"Metadata-Flavor": "Google"})
            return parse_gcp(reply, time.time())

        return ask("preempted") or ask("maintenance-event")

    def _azure(self) -> Evictions:
        headers = {"Metadata": "true"}
        # Every machine of a scale set is told of the others' events too.
        self._machine = self._machine or self._ask(
            "/metadata/instance/compute/name?api-version=2021-02-01&format=text", headers
        )
        events = "/metadata/scheduledevents?api-version=2020-07-01"
        reply = self._ask(events, headers, timeout_s=bounds.AZURE_METADATA_S)
        return parse_azure(reply, self._machine, time.time())

    def _ask(
        self,
        path: str,
        headers: dict[str, str],
        method: str = "GET",
        timeout_s: float = bounds.METADATA_S,
        may_be_absent: bool = False,
    ) -> str:
        """Return the reply's text. Raise `HTTPError` if it is an error, too long or too slow."""
        give_up_at, body = time.monotonic() + timeout_s, b""
        url = self._url + path
        with self._client.stream(method, url, headers=headers, timeout=timeout_s) as reply:
            if may_be_absent and reply.status_code == httpx.codes.NOT_FOUND:
                return ""
            if not reply.is_success:
                raise httpx.HTTPError(f"{url} answers {reply.status_code}")
            for chunk in reply.iter_raw():
                body += chunk
                if len(body) > MAX_REPLY_BYTES or time.monotonic() > give_up_at:
                    raise httpx.HTTPError(f"the answer of {url} does not end")
        return body.decode(errors="replace").strip()


def parse_aws(reply: str, now: float) -> Evictions:
    notice = _object(reply)
    if notice.get("action") not in ("terminate", "stop", "hibernate"):
        return {}
    when = str(notice.get("time"))
    return {when: _unix_time(when, datetime.fromisoformat) or now + AWS_WARNING_S}


def parse_gcp(reply: str, now: float) -> Evictions:
    warnings_s = {"TRUE": SHORT_WARNING_S, "TERMINATE_ON_HOST_MAINTENANCE": GCP_MAINTENANCE_S}
    return {word: now + warnings_s[word]} if (word := reply.strip().upper()) in warnings_s else {}


def parse_azure(reply: str, machine: str, now: float) -> Evictions:
    return {
        str(event.get("EventId")): _unix_time(str(event.get("NotBefore")), parsedate_to_datetime)
        or now + SHORT_WARNING_S
        for event in _list(_object(reply).get("Events"))
        if isinstance(event, dict)
        and event.get("EventType") in ("Preempt", "Terminate")
        and machine.lower() in (str(name).lower() for name in _list(event.get("Resources")))
    }


def _object(reply: str) -> dict[str, Any]:
    try:
        value = json.loads(reply)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _unix_time(text: str, parse: Callable[[str], datetime]) -> float | None:
    try:
        when = parse(text)
        return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
