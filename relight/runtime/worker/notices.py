"""Watches for a notice that this node will go away, from `relight drain` or from its cloud.

Each worker runs `watch`, and passes the notices to the controller. `relight drain` calls
`announce`, which writes a file that the watchers on its machine poll.
"""

import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

from relight import bounds
from relight.errors import RelightError
from relight.runtime.protocol.messages import News, Notice, NoticesUnreadable
from relight.storage.threads import background

FAILURES_TO_WARN = 5
"""How many polls must fail in a row, since a metadata service drops a request now and then."""


def watch(
    cloud: str, url: str | None, joined_at: float, tell: Callable[[News], None]
) -> Callable[[], None]:
    """Call `tell` once for each notice, from a thread. Return a function that ends the watch."""
    stopped = threading.Event()

    def start(source: str, poll: Callable[[], Mapping[Hashable, float]], every_s: float) -> None:
        def keep_polling() -> None:
            delivered, failures = set(), 0
            while not stopped.is_set():
                try:
                    for key, deadline in poll().items():
                        if key not in delivered and not stopped.is_set():
                            delivered.add(key)
                            tell(Notice(deadline - time.time(), source))
                    failures = 0
                except Exception as error:
                    if (failures := failures + 1) == FAILURES_TO_WARN:
                        tell(NoticesUnreadable(f"{type(error).__name__}: {error}"))
                stopped.wait(every_s)

        background(keep_polling)

    start("relight drain", lambda: _announced(joined_at), bounds.FILE_NOTICE_POLL_S)
    if cloud != "none":
        from relight.runtime.worker.clouds import MetadataService  # httpx is slow to import

        start(cloud, MetadataService(cloud, url).evictions, bounds.CLOUD_NOTICE_POLL_S)
    return stopped.set


def announce(within_s: float) -> None:
    """Tell the watchers on this machine that it goes away in `within_s` seconds."""
    now, file = time.time(), _file(os.getuid())
    try:
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".relight-") as folder:
            draft = Path(folder, file.name)
            draft.write_text(json.dumps({"at": now, "deadline": now + within_s}))
            draft.chmod(0o644)  # root's notice is for every user's runs
            draft.replace(file)
    except OSError as error:
        raise RelightError(
            f"Cannot write the notice to {file}: {error.strerror}. "
            "Set RELIGHT_NOTICE_DIR to a writable folder, here and for the node's Ray."
        ) from None


def _announced(joined_at: float) -> dict[Hashable, float]:
    """Return the deadlines that `relight drain` has announced, run by this user or by root."""
    deadlines: dict[Hashable, float] = {}
    for uid in {os.getuid(), 0}:
        try:
            notice = json.loads(_read_own_file(uid))
            at, deadline = float(notice["at"]), float(notice["deadline"])
        except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
            continue
        # A host that was evicted and came back may still hold the file.
        if at >= joined_at and time.time() - bounds.STALE_NOTICE_S < deadline < float("inf"):
            deadlines[uid, at] = deadline
    return deadlines


def _read_own_file(uid: int) -> bytes:
    # Anyone can write to the temporary folder: follow no link, wait on no pipe, check the owner.
    descriptor = os.open(_file(uid), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        return os.read(descriptor, 1024) if os.fstat(descriptor).st_uid == uid else b""
    finally:
        os.close(descriptor)


def _file(uid: int) -> Path:
    folder = os.environ.get("RELIGHT_NOTICE_DIR") or tempfile.gettempdir()
    return Path(folder, f"relight-notice-{uid}.json")
