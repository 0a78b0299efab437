"""A folder that one owner's slots on a node share, for the code and for restored checkpoints."""

import fcntl
import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = "relight-slots-"


class Scratch:
    """Each slot holds a shared lock on the folder, so one with no lock is safe to remove."""

    def __init__(self, token: str) -> None:
        root = Path(os.environ.get("RELIGHT_SCRATCH_DIR") or tempfile.gettempdir())
        self.path = root / f"{PREFIX}{token}"
        while True:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # a neighbour's sweep came between
                self._fd = os.open(self.path, os.O_RDONLY)
                fcntl.flock(self._fd, fcntl.LOCK_SH)
                if os.fstat(self._fd).st_nlink:
                    break
                os.close(self._fd)
        self._sweep()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The node's slots take turns, so that each file is fetched once."""
        with (self.path / "turn").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def unpack(self, code: bytes) -> Path:
        folder, draft = self.path / "code", self.path / "code.draft"
        with self.turn():
            if not folder.exists():
                draft.mkdir(exist_ok=True)
                with zipfile.ZipFile(io.BytesIO(code)) as archive:
                    for member in archive.infolist():
                        os.chmod(archive.extract(member, draft), member.external_attr >> 16 & 0o777)
                draft.rename(folder)
        return folder

    def close(self) -> None:
        os.close(self._fd)
        self._sweep()

    def _sweep(self) -> None:
        """Remove the folders of slots that are gone, also of those that were killed."""
        for folder in self.path.parent.glob(f"{PREFIX}*"):
            with suppress(OSError):
                fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    if os.fstat(fd).st_uid == os.getuid():
                        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(folder)
                finally:
                    os.close(fd)
