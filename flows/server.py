"""Chooses the Prefect server that the flows and the commands talk to.

A configured server comes first, and then one that this user's `relight serve` has started. With
neither, a flow starts a throwaway server. `runtime/embedded/prefect_server.py` runs the last two.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from prefect import get_client
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_LOGGING_TO_API_ENABLED,
    PREFECT_UI_URL,
    get_current_settings,
    temporary_settings,
)

from relight.errors import Refused
from relight.runtime.embedded import prefect_server, sign_in


@contextmanager
def configured_or_served() -> Iterator[None]:
    """Use the server of this user's `relight serve`, with its password, unless another is set."""
    url = _served_url()
    if url is None:
        yield
        return
    with prefect_server.holding_password() as password:
        ui = url.removesuffix("/api")
        settings: dict[Any, Any] = {PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: password}
        with temporary_settings(settings | {PREFECT_UI_URL: ui}):
            yield


@contextmanager
def a_server() -> Iterator[None]:
    """Start a throwaway server, if none is configured."""
    if get_current_settings().api.url:
        yield
        return
    service, password = prefect_server.throwaway()
    url = service.address("The embedded Prefect server")
    settings: dict[Any, Any] = {PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: password}
    with temporary_settings(settings | {PREFECT_LOGGING_TO_API_ENABLED: False}):
        yield


def link_to(path: str) -> str:
    """Return a link to a page of Prefect's UI. Under `relight serve`, it signs this user in."""
    settings = get_current_settings()
    link = f"{settings.ui_url}/{path}"
    if _served_url() and (password := settings.api.auth_string):
        return f"{link}?{sign_in.KEY}={sign_in.key_for(password.get_secret_value())}"
    return link


def check_server() -> None:
    """Raise `Refused` if the configured server is down, or rejects this user's credentials.

    Without this check, Prefect's client would print a long traceback.
    """
    if not (url := get_current_settings().api.url):
        return
    with configured_or_served(), get_client(sync_client=True) as client:
        if problem := client.api_healthcheck():
            raise Refused(
                f"No Prefect server answers at {url} ({problem}). Start it, or unset "
                "PREFECT_API_URL to use an embedded one."
            )
        try:
            client.hello()
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.UNAUTHORIZED:
                raise Refused(
                    f"The Prefect server at {url} refuses this user. Set PREFECT_API_AUTH_STRING "
                    "to its password, or PREFECT_API_KEY for Prefect Cloud."
                ) from None


def _served_url() -> str | None:
    """Return the URL of a server that `relight serve` has started, unless another is configured."""
    configured = (get_current_settings().api.url or "").rstrip("/")
    wanted = configured.replace("//localhost:", "//127.0.0.1:")
    return next((url for url in prefect_server.announced() if wanted in ("", url)), None)
