"""The servers that relight starts for a user let in nobody else."""

import base64
import os
import socket
import stat

import pytest
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from relight.errors import Refused
from relight.flows.server import a_server, check_server, configured_or_served, link_to
from relight.runtime.embedded import prefect_server, sign_in
from relight.runtime.embedded.prefect_server import PASSWORD_FILE, announcing, holding_password
from tests.served import assert_needs_the_password

URL = "http://127.0.0.1:4201/api"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    return tmp_path


def test_the_password_is_private_and_is_replaced_once_nobody_holds_it(home):
    with holding_password() as first, holding_password() as meanwhile:
        assert stat.S_IMODE((home / PASSWORD_FILE).stat().st_mode) == 0o600
    with holding_password() as second:
        assert (home / PASSWORD_FILE).read_text() == f"{second}\n"
    assert first == meanwhile != second
    with holding_password("me:chosen") as chosen:
        assert chosen == "me:chosen"
        with pytest.raises(Refused, match="a different password"), holding_password("me:other"):
            pass


@pytest.mark.parametrize("configured", [None, URL, "http://localhost:4201/api/"])
def test_the_users_commands_get_the_password_and_links_get_only_a_key(home, configured):
    with (
        holding_password() as password,
        announcing(4201, URL),
        temporary_settings({PREFECT_API_URL: configured}),
        configured_or_served(),
    ):
        api, link = get_current_settings().api, link_to("runs")
    assert (api.url, api.auth_string.get_secret_value()) == (URL, password)
    assert link == f"http://127.0.0.1:4201/runs?relight-key={sign_in.key_for(password)}"


def test_no_other_server_gets_the_password(home):
    with (
        holding_password(),
        announcing(4201, URL),
        temporary_settings({PREFECT_API_URL: "http://127.0.0.1:4202/api"}),
        configured_or_served(),
    ):
        assert get_current_settings().api.auth_string is None
        assert "relight-key" not in link_to("runs")


@pytest.mark.parametrize(
    ("key", "user", "is_signed_in"),
    [
        (sign_in.key_for("a:b"), os.getuid(), True),
        (sign_in.key_for("a:b"), os.getuid() + 1, False),
        (sign_in.key_for("a:b"), None, False),
        (sign_in.key_for("another"), os.getuid(), False),
        ("ü", os.getuid(), False),
        ("", os.getuid(), False),
    ],
)
def test_a_link_signs_in_only_its_user(monkeypatch, key, user, is_signed_in):
    monkeypatch.setattr(sign_in, "owner_of", lambda client, server: user)
    browser = TestClient(sign_in.SignIn(PlainTextResponse("the UI"), "a:b"))
    page = browser.get("/runs", params={sign_in.KEY: key}).text
    assert (base64.b64encode(b"a:b").decode() in page) == is_signed_in == (page != "the UI")


def test_a_connection_has_an_owner_only_while_it_is_open():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            ends = client.getsockname(), listener.getsockname()
            assert sign_in.owner_of(*ends) == os.getuid()
        assert sign_in.owner_of(*ends) is None  # the kernel lists a closed one as root's


@pytest.mark.slow
def test_the_throwaway_server_needs_a_password_too():
    try:
        with a_server():
            api = get_current_settings().api
            assert_needs_the_password(api.url, api.auth_string.get_secret_value())
            check_server()
            wrong = temporary_settings({PREFECT_API_AUTH_STRING: "a:wrong"})
            with wrong, pytest.raises(Refused, match="Set PREFECT_API_AUTH_STRING"):
                check_server()
    finally:
        prefect_server.throwaway().service.stop()
        prefect_server.throwaway.cache_clear()


def test_rays_files_lie_in_a_private_folder(cluster):
    assert list(cluster.head.folder.glob("*/session_latest/sockets/raylet"))
    assert stat.S_IMODE(cluster.head.folder.stat().st_mode) == 0o700
