"""Runs a server in its own session, and kills its process tree when its starter ends.

In the starter's session the server would get every Ctrl-C, and a Prefect worker's SIGTERM, and
would be gone before the run could use it to clean up.
"""

import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from relight import bounds
from relight.errors import RelightError
from relight.job import credentials
from relight.runtime.worker import reaper

MAX_TEMP_CHARS = 16
"""The length of the longest temp folder's path that can be used.

Ray's sockets lie deep in that folder, and a socket's path holds 107 bytes at most.
"""


class Service:
    """Calls `serve(folder, announce, **settings)` of the module, in a new process."""

    def __init__(self, module: str, settings: Mapping[str, Any], env: Mapping[str, str]) -> None:
        short = len(tempfile.gettempdir()) <= MAX_TEMP_CHARS
        self.folder = Path(tempfile.mkdtemp(prefix="relight-", dir=None if short else "/tmp"))
        self._address: str | None = None
        with (self.folder / "output").open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", __name__, module, self.folder, json.dumps(settings)],
                # Ray passes its environment on to trainers, and `relight serve` holds the secrets
                # of every job.
                env={**credentials.without_supplied(os.environ), **env},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        self._output = (self.folder / "output").open(errors="replace")

    def address(self, what: str, check: Callable[[], None] = lambda: None) -> str:
        """Wait until the service is up, and return its address. `check` may raise to end that."""
        assert self._process.stdout
        deadline = time.monotonic() + bounds.SERVICE_START_S
        while self._address is None:
            check()
            if select.select([self._process.stdout], [], [], 0.2)[0]:
                self._address = self._process.stdout.readline().decode().strip()
            elif time.monotonic() > deadline:
                raise RelightError(f"{what} did not start within {bounds.SERVICE_START_S} s.")
        if not self._address:
            last = self._output.read().strip().rpartition("\n")[2]
            raise RelightError(f"{what} did not start: {last}")
        return self._address

    def stop(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(bounds.SERVICE_STOP_S)
        self._process.stdout.close()
        self._output.close()


def _main(module: str, folder: str, settings: str) -> None:
    """Fork the server. Once it ends or stdin closes, kill all descendants and delete the folder."""
    reaper.adopt_orphans()
    announcements = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if (pid := os.fork()) == 0:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

        def announce(address: str) -> None:
            with announcements:
                print(address, file=announcements)

        import_module(module).serve(Path(folder), announce, **json.loads(settings))
        return
    announcements.close()
    reaper.wait_or_kill(pid, until=lambda: os.read(0, 1))
    reaper.kill_descendants()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
