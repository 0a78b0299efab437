"""Makes the controller's calls to loopback bypass an HTTP proxy.

Prefect's clients take their proxy from the environment alone, and make no exception for loopback.
So `no_proxy` is extended, and its original value is kept in `USERS_ENV` for the trainers.
"""

import json
import os

from relight.runtime.embedded.ray_head import USERS_ENV

LOOPBACK = "localhost,127.0.0.1,::1"
NAMES = ("no_proxy", "NO_PROXY")


def bypass_for_loopback() -> None:
    has_proxy = any(
        name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ
    )
    listed = next(filter(None, map(os.environ.get, NAMES)), "")
    if has_proxy and listed != "*" and LOOPBACK not in listed:
        os.environ[USERS_ENV] = json.dumps({name: os.environ.get(name) for name in NAMES})
        os.environ.update(dict.fromkeys(NAMES, f"{listed},{LOOPBACK}".lstrip(",")))
