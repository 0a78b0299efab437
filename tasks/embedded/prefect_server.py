"""A Prefect server on loopback: a throwaway one for a single process, or one with the UI."""

import atexit
import fcntl
import functools
import gc
import os
import shutil
import socket
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib import metadata
from pathlib import Path

from relight.tasks.embedded.service import Service

ENV = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "DO_NOT_TRACK": "1",
    # Or the list of runs would begin with an hour of recoveries that have yet to run.
    "PREFECT_SERVER_SERVICES_SCHEDULER_MIN_SCHEDULED_TIME": "PT2M",
}
ANNOUNCEMENT = "relight-serve.url"


@functools.cache
def throwaway() -> Service:
    """One for the process. Its database goes with it: the run's log is the lasting record."""
    server = Service(__name__, {"port": 0, "lasting": False}, ENV)
    atexit.register(server.stop)
    return server


def with_ui(port: int) -> Service:
    """It keeps its database where Prefect's own settings say, by default in ~/.prefect."""
    return Service(__name__, {"port": port, "lasting": True}, ENV)


@contextmanager
def announcing(url: str) -> Iterator[None]:
    """Let this user's runs find the server. The lock ends with the process, however that ends."""
    (path := home() / ANNOUNCEMENT).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(url, file=file, flush=True)
        os.replace(file.name, path)
        yield


def announced() -> str | None:
    with suppress(OSError), (home() / ANNOUNCEMENT).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().strip()
    return None


def home() -> Path:
    return Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()


def serve(folder: Path, announce: Callable[[str], None], port: int, lasting: bool) -> None:
    listener = socket.create_server(("127.0.0.1", port))
    # Or each reply on a connection that is reused waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
    os.environ["PREFECT_API_URL"] = url
    database, blank = folder / "prefect.db", _blank_database()
    if not lasting:
        with suppress(OSError):
            shutil.copyfile(blank, database)
        os.environ.update(
            PREFECT_HOME=str(folder),
            PREFECT_SERVER_DATABASE_CONNECTION_URL=f"sqlite+aiosqlite:///{database}",
            PREFECT_SERVER_DATABASE_MIGRATE_ON_START=str(not database.exists()),
            PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
            PREFECT_SERVER_UI_ENABLED="false",
        )
    gc.disable()
    import uvicorn
    from prefect.server.api.server import create_app

    from relight.tasks.embedded.sqlite_retries import RetryWhenBusy

    app = create_app(ephemeral=not lasting, final=True)
    app.api_app.add_middleware(RetryWhenBusy)  # type: ignore[attr-defined]
    gc.freeze()
    gc.enable()

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                if not lasting and not blank.exists():
                    _keep_copy(database, blank)
                announce(url)

    Server(uvicorn.Config(app, log_level="error", lifespan="on")).run([listener])


def _blank_database() -> Path:
    """Migrating a new database takes several seconds, so only the first start does it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache / "relight" / f"prefect-{metadata.version('prefect')}.db"


def _keep_copy(database: Path, copy: Path) -> None:
    with suppress(OSError, sqlite3.Error):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=copy.parent) as drafts:
            with closing(sqlite3.connect(database)) as connection:
                connection.execute("VACUUM INTO ?", [f"{drafts}/draft"])
            os.replace(f"{drafts}/draft", copy)
