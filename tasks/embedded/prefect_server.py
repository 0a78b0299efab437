"""A Prefect server on loopback: a throwaway one for a single process, or one with the UI."""

import atexit
import functools
import gc
import os
import socket
from collections.abc import Callable
from pathlib import Path

from relight.tasks.embedded.tether import Tethered

ENV = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}


@functools.cache
def throwaway() -> Tethered:
    """One for the process. Its database goes with it: the run's log is the lasting record."""
    server = Tethered(__name__, {"port": 0, "lasting": False}, ENV)
    atexit.register(server.stop)
    return server


def with_ui(port: int) -> Tethered:
    """It keeps its database where Prefect's own settings say, by default in ~/.prefect."""
    return Tethered(__name__, {"port": port, "lasting": True}, ENV)


def serve(folder: Path, announce: Callable[[str], None], port: int, lasting: bool) -> None:
    listener = socket.create_server(("127.0.0.1", port))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
    os.environ["PREFECT_API_URL"] = url
    if not lasting:
        os.environ.update(
            PREFECT_HOME=str(folder),
            PREFECT_SERVER_DATABASE_CONNECTION_URL=f"sqlite+aiosqlite:///{folder}/prefect.db",
            PREFECT_SERVER_DATABASE_MIGRATE_ON_START="false",
            PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
            PREFECT_SERVER_UI_ENABLED="false",
        )
    gc.disable()
    import sqlalchemy
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database.orm_models import Base

    if not lasting:  # running every migration instead would take several seconds
        with sqlalchemy.create_engine(f"sqlite:///{folder}/prefect.db").begin() as database:
            database.exec_driver_sql("PRAGMA synchronous = OFF")
            Base.metadata.create_all(database)
    app = create_app(ephemeral=not lasting, final=True)
    gc.freeze()
    gc.enable()

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                announce(url)

    Server(uvicorn.Config(app, log_level="error", lifespan="on")).run([listener])
