"""Holds, with which a reader keeps a live run from deleting files that it is downloading.

A hold is a small file that names one of the run's folders. The reader writes its hold before it
reads the log, and the controller looks for holds after it has logged that a checkpoint is retired.
So either the reader never chooses that checkpoint, or the controller sees the hold. A hold delays
only the deletion of files: the log retires the checkpoint as usual.
"""

import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from pydantic import AwareDatetime, ValidationError

from relight import bounds
from relight.run.data import Data
from relight.run.model import now
from relight.storage import paths
from relight.storage.best_effort import best_effort
from relight.storage.store import Store
from relight.storage.threads import spawn

EXPIRY_S = 600
"""A hold expires unless it is renewed within this time, which is long to allow for clock skew."""


class _HoldFile(Data):
    folder: str
    files: tuple[str, ...] = ()
    """The files in other folders that the held checkpoint borrows from."""
    at: AwareDatetime


class Hold:
    """Holds a folder of the run during a `with` block. Without write access it has no effect."""

    def __init__(self, run_store: Store, folder: str) -> None:
        self._store = run_store.within(bounds.FIRST_TRY_S)
        self._path, self._folder = f"{paths.HOLDS}/{uuid.uuid4().hex}", folder
        self._files: tuple[str, ...] = ()
        self._released = threading.Event()

    def __enter__(self) -> Self:
        self._write()
        self._renewing = spawn(self._renew)
        return self

    def narrow(self, folder: str, files: tuple[str, ...] = ()) -> None:
        """Hold only this folder and these files from now on."""
        self._folder, self._files = folder, files
        self._write()

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._renewing.result()
        with best_effort("release a hold, which will expire instead"):
            self._store.remove([self._path])

    def _renew(self) -> None:
        while not self._released.wait(EXPIRY_S / 10):
            self._write()

    def _write(self) -> None:
        data = (
            _HoldFile(folder=self._folder, files=self._files, at=now()).model_dump_json().encode()
        )
        with best_effort(f"hold the files of {self._store.name}"):
            self._store.write(self._path, data, durable=False)


def remove_unless_held(run_store: Store, files: Iterable[str]) -> None:
    """Delete the files that no reader holds."""
    if files := list(files):
        held = _held_paths(run_store.at(paths.HOLDS))
        run_store.remove(file for file in files if not file.startswith(held))


def _held_paths(holds: Store) -> tuple[str, ...]:
    """Return the held folders and files, and delete the expired holds of killed readers."""
    held: list[str] = []
    expired = []
    # This user may have no permission to read another user's hold. That must not keep the run from
    # deleting its old checkpoints.
    with best_effort(f"read and tidy {holds.url}"):
        for name in holds.names():
            with suppress(ValidationError):  # the hold was just released, or is half written
                hold = _HoldFile.model_validate_json(holds.read(name) or b"")
                if (now() - hold.at).total_seconds() < EXPIRY_S:
                    held += f"{hold.folder}/", *hold.files
                else:
                    expired.append(name)
        holds.remove(expired)
    return tuple(held)
