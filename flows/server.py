"""Chooses the Prefect server: the configured one, that of a `relight serve`, or a throwaway."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect import get_client
from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_LOGGING_TO_API_ENABLED,
    PREFECT_UI_URL,
    get_current_settings,
    temporary_settings,
)

from relight.schema.errors import Refused
from relight.tasks.embedded import prefect_server


@contextmanager
def configured_or_served() -> Iterator[None]:
    """Use the server that a `relight serve` has started on this machine, if none is configured."""
    if url := not get_current_settings().api.url and prefect_server.announced():
        with temporary_settings({PREFECT_API_URL: url, PREFECT_UI_URL: url.removesuffix("/api")}):
            yield
    else:
        yield


@contextmanager
def a_server() -> Iterator[None]:
    if get_current_settings().api.url:
        yield
        return
    url = prefect_server.throwaway().address("The embedded Prefect server")
    with temporary_settings({PREFECT_API_URL: url, PREFECT_LOGGING_TO_API_ENABLED: False}):
        yield


def check_server() -> None:
    """Refuse if the configured server is down. Prefect's client would print a long traceback."""
    if url := get_current_settings().api.url:
        with get_client(sync_client=True) as client:
            if problem := client.api_healthcheck():
                raise Refused(
                    f"No Prefect server answers at {url} ({problem}). Start it, or unset "
                    "PREFECT_API_URL to use an embedded one."
                )
