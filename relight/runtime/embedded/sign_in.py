"""Signs the user's browser in to the Prefect server, when it opens a link that relight printed.

A link ends up in logs and on the browser's command line, where other users can read it. So it
holds a key and not the password, and the key works only on a connection that this user has made.
"""

import base64
import hmac
import os
import socket
import sys
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Receive, Scope, Send

KEY = "relight-key"
ESTABLISHED = "01"
# Both of Prefect's UIs keep the password under this name, as their login form stores it.
PAGE = """<!doctype html><title>relight</title><script>
localStorage.setItem("prefect-password", "{token}");
location.replace(location.origin + location.pathname);
</script>"""


def key_for(password: str) -> str:
    return hmac.digest(password.encode(), b"sign in", "sha256").hex()[:24]


class SignIn:
    """Middleware that signs in a link with the key. Other visitors get Prefect's login form."""

    def __init__(self, app: ASGIApp, password: str) -> None:
        self._app, self._key = app, key_for(password).encode()
        page = PAGE.format(token=base64.b64encode(password.encode()).decode())
        self._page = HTMLResponse(page, headers={"Cache-Control": "no-store"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._page if scope["type"] == "http" and self._is_the_user(scope) else self._app
        await app(scope, receive, send)

    def _is_the_user(self, scope: Scope) -> bool:
        if not hmac.compare_digest(Request(scope).query_params.get(KEY, "").encode(), self._key):
            return False
        # Root can read the password anyway, and on some systems it runs the port forwarder.
        return owner_of(scope["client"], scope["server"]) in (os.getuid(), 0)


def owner_of(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """Return the uid that made this loopback connection. An SSH tunnel has its login's uid."""
    wanted = [_as_listed(*client), _as_listed(*server), ESTABLISHED]
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return next((int(row[7]) for row in rows if row[1:4] == wanted), None)


def _as_listed(host: str, port: int) -> str:
    return f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
