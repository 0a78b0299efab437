"""A reader's hold on a live run's files, which keeps the run from deleting them in mid-download.

The reader writes its hold before it reads the log, and the owner looks for holds after it has
logged a retirement. So either the reader never chooses that checkpoint, or the owner sees the hold.
A hold delays only the deletion of files: the log retires the checkpoint as usual.
"""

import logging
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from pydantic import AwareDatetime, ValidationError

from relight.schema import bounds
from relight.schema.data import Data
from relight.schema.errors import StorageError
from relight.schema.run import now
from relight.storage import paths
from relight.storage.store import Store
from relight.storage.threads import spawn

logger = logging.getLogger(__name__)

EXPIRY_S = 600
"""A hold that was not renewed for this long is void. It allows for clocks that differ."""


class _Held(Data):
    folder: str
    at: AwareDatetime


class Hold:
    """Holds a folder of the run. A reader that may not write to the storage holds nothing."""

    def __init__(self, run_store: Store, folder: str) -> None:
        self._store = run_store.within(bounds.FIRST_TRY_S)
        self._path, self._folder = f"{paths.HOLDS}/{uuid.uuid4().hex}", folder
        self._released = threading.Event()

    def __enter__(self) -> Self:
        self._write()
        self._renewing = spawn(self._renew)
        return self

    def narrow(self, folder: str) -> None:
        self._folder = folder
        self._write()

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._renewing.result()
        with suppress(StorageError):  # it then expires
            self._store.remove([self._path])

    def _renew(self) -> None:
        while not self._released.wait(EXPIRY_S / 10):
            self._write()

    def _write(self) -> None:
        data = _Held(folder=self._folder, at=now()).model_dump_json().encode()
        try:
            self._store.write(self._path, data, durable=False)
        except StorageError as error:
            logger.debug("The checkpoint is read without a hold: %s", error)


def remove_unless_held(run_store: Store, files: Iterable[str]) -> None:
    """Delete the files that no reader holds. The hold of a reader that was killed expires."""
    if not (files := list(files)):
        return
    held, expired = [], []
    for path in (f"{paths.HOLDS}/{name}" for name in run_store.names(paths.HOLDS)):
        with suppress(ValidationError):  # it has just been released, or is an unfinished draft
            hold = _Held.model_validate_json(run_store.read(path) or b"")
            if (now() - hold.at).total_seconds() < EXPIRY_S:
                held.append(f"{hold.folder}/")
            else:
                expired.append(path)
    run_store.remove([*expired, *(file for file in files if not file.startswith(tuple(held)))])
