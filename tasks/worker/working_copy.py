"""A node's copy of the working folder: what trainers change in it is stored with the run.

An index beside the folder says which files came with the code or from storage, as git's index
does. Any process on the node can therefore tell what is not stored yet, and store it.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import signal
import socket
import stat
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from relight.schema.errors import CheckpointDamaged, StorageError
from relight.storage import outputs, paths, transfer
from relight.storage.outputs import Left, Manifest, Version
from relight.storage.store import Store
from relight.storage.threads import each
from relight.tasks.worker import archives

WORKING_DIR = "working_dir"
MAX_FILES = 100_000
UPLOADS = 4
RESTORE_TRIES = 3
OPEN_S = 5
OPEN_BYTES_PER_S = 1 << 20
"""A file that has been open for writing for `OPEN_S`, and a second more for each of these, is a
log and not a half-written checkpoint. It is then stored as far as it goes."""


class Stamp(NamedTuple):
    size_bytes: int
    mtime_ns: int
    inode: int


class Known(BaseModel):
    stamp: Stamp
    ids: tuple[str, ...] = ()
    """The stored versions that have this content. None for a file that came with the code."""


class Index(BaseModel):
    run_url: str
    copy_id: str
    max_bytes: int
    rank: int = 0
    attempt: int = 0
    known: dict[str, Known] = {}
    manifest: Manifest = Manifest()


class WorkingCopy:
    def __init__(self, scratch: Path) -> None:
        self.folder = scratch / WORKING_DIR
        self._scratch, self._index_file = scratch, scratch / "index.json"
        self._open_since: dict[str, float] = {}

    def unpack(
        self, archive: bytes, links: Mapping[str, str], run_url: str, max_bytes: int
    ) -> None:
        """Make the copy, unless another slot on the node has."""
        with self._locked():
            if self._index_file.exists():
                return
            shutil.rmtree(self.folder, ignore_errors=True)
            archives.extract(archive, links, self.folder)
            known = {name: Known(stamp=stamp) for name, stamp in self._scan().items()}
            self._write(
                Index(run_url=run_url, copy_id=uuid.uuid4().hex, max_bytes=max_bytes, known=known)
            )

    def is_of(self, run_url: str) -> bool:
        return self._index_file.exists() and self._read().run_url == run_url

    def has_unstored_files(self) -> bool:
        return self._index_file.exists() and bool(_changed(self._read(), self._scan()))

    def store(self, run_store: Store) -> Left | None:
        """Store what has changed, but for files that are being written. Returns what must stay."""
        with self._locked():
            index, found = self._read(), self._scan()
            changed = _changed(index, found)
            fitting = _fitting(index, found, changed)
            uploaded: dict[str, tuple[Version, Stamp]] = {}

            def upload(name: str) -> None:
                with suppress(FileNotFoundError):
                    if result := self._upload(run_store.at(paths.OUTPUTS), index, name):
                        uploaded[name] = result

            try:
                each(upload, fitting, UPLOADS)
            finally:
                left = self._left({name: found[name] for name in changed - fitting})
                self._publish(run_store, index, uploaded, index.known.keys() - found.keys(), left)
            return left

    def restore(self, run_store: Store, attempt: int, rank: int) -> None:
        """Bring in what the other nodes have stored. `rank` is the first on this node."""
        with self._locked():
            index = self._read()
            if index.attempt != attempt:
                index.attempt, index.rank = attempt, rank
                for tries_left in reversed(range(RESTORE_TRIES)):
                    try:
                        self._restore(run_store, index)
                        break
                    except CheckpointDamaged as error:  # or its node has just replaced it
                        if not tries_left:
                            raise StorageError(
                                f"A file that an earlier attempt wrote is damaged: {error}. Put "
                                "it back, or delete that copy's folder to go on without it."
                            ) from None

    def _restore(self, run_store: Store, index: Index) -> None:
        stored, found = outputs.read(run_store), self._scan()
        wanted, unstored = stored.for_rank(index.rank), _changed(index, found)
        for name in found.keys() - wanted.keys() - unstored:
            if index.known[name].ids:  # another node has deleted it
                (self.folder / name).unlink()
                del index.known[name]
        equal = {
            name: tuple(
                v.content.name for v in stored.versions[name] if v.content.hash == ours.content.hash
            )
            for name, ours in wanted.items()
            if name not in unstored and not self._is_in_the_way(name)
        }
        missing = {
            name: wanted[name]
            for name, ids in equal.items()
            if name not in found or set(ids).isdisjoint(index.known[name].ids)
        }
        if missing:
            outputs.download(run_store, missing, self._scratch / "incoming", self.folder)
        for name, ids in equal.items():
            stamp = _stamp((self.folder / name).lstat()) if name in missing else found[name]
            index.known[name] = Known(stamp=stamp, ids=ids)
        self._write(index)

    def _is_in_the_way(self, name: str) -> bool:
        """Whether this node has a folder of that name, or a file or link where it needs one."""
        path, folders = self.folder / name, [self.folder / up for up in Path(name).parents[:-1]]
        is_folder = path.is_dir() and not path.is_symlink()
        return is_folder or any(folder.is_symlink() or folder.is_file() for folder in folders)

    def _upload(self, store: Store, index: Index, name: str) -> tuple[Version, Stamp] | None:
        path, id = self.folder / name, f"{index.copy_id}/{outputs.FILES}/{uuid.uuid4().hex}"
        if stat.S_ISLNK((status := path.lstat()).st_mode):
            target = memoryview(os.readlink(bytes(path)))
            store.write(id, bytes(target))
            content = transfer.describe(id, target)
        else:
            with path.open("rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if self._is_being_written(name, file.fileno(), status.st_size):
                    return None
                if not (sent := transfer.upload_file(store, id, file.fileno(), status.st_size)):
                    return None
                content = sent
        version = Version(
            name=name,
            content=content,
            rank=index.rank,
            attempt=index.attempt,
            mode=stat.S_IMODE(status.st_mode),
            mtime_ns=status.st_mtime_ns,
            is_link=stat.S_ISLNK(status.st_mode),
        )
        return version, _stamp(status)

    def _is_being_written(self, name: str, fd: int, size_bytes: int) -> bool:
        if _has_a_writer(fd):
            open_s = time.monotonic() - self._open_since.setdefault(name, time.monotonic())
            if open_s < OPEN_S + size_bytes / OPEN_BYTES_PER_S:
                return True
        self._open_since.pop(name, None)
        return False

    def _publish(
        self,
        run_store: Store,
        index: Index,
        uploaded: Mapping[str, tuple[Version, Stamp]],
        deleted: set[str],
        left: Left | None,
    ) -> None:
        earlier = [index.known.pop(name) for name in (*uploaded, *deleted) if name in index.known]
        obsolete = {id for known in earlier for id in known.ids}
        kept = (v for v in index.manifest.versions if v.content.name not in obsolete)
        foreign = {id for id in obsolete if not id.startswith(index.copy_id)}
        manifest = Manifest(
            versions=(*kept, *(version for version, _ in uploaded.values())),
            replaced=index.manifest.replaced | foreign,
            left=left,
        )
        if manifest != index.manifest:
            outputs.publish(run_store, index.copy_id, manifest, obsolete)
            for name, (version, stamp) in uploaded.items():
                index.known[name] = Known(stamp=stamp, ids=(version.content.name,))
            index.manifest = manifest
            self._write(index)

    def _left(self, files: Mapping[str, Stamp]) -> Left | None:
        if not files:
            return None
        return Left(
            host=socket.gethostname(),
            folder=str(self.folder),
            files=len(files),
            size_bytes=sum(stamp.size_bytes for stamp in files.values()),
            largest=max(files, key=files.__getitem__).encode(errors="backslashreplace").decode(),
        )

    def _scan(self) -> dict[str, Stamp]:
        """The files and links. What lies behind a link is on a disk of the user's choice."""
        found, folders = {}, [""]
        for folder in folders:
            with suppress(FileNotFoundError, NotADirectoryError):
                for entry in list(os.scandir(self.folder / folder)):
                    if entry.is_dir(follow_symlinks=False):
                        folders += [f"{folder}{entry.name}/"] * (entry.name != "__pycache__")
                    elif entry.is_symlink() or entry.is_file():
                        with suppress(FileNotFoundError):
                            found[folder + entry.name] = _stamp(entry.stat(follow_symlinks=False))
        return found

    def _read(self) -> Index:
        return Index.model_validate_json(self._index_file.read_bytes())

    def _write(self, index: Index) -> None:
        (draft := self._index_file.with_suffix(".draft")).write_text(
            index.model_dump_json(), "utf-8"
        )
        draft.replace(self._index_file)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._scratch / "index.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ino)


def _changed(index: Index, found: Mapping[str, Stamp]) -> set[str]:
    known = index.known
    return {name for name in found if name not in known or known[name].stamp != found[name]}


def _fitting(index: Index, found: Mapping[str, Stamp], changed: set[str]) -> set[str]:
    """Those of the changed files that the limits leave room for, the smallest first."""
    stored = [name for name in found.keys() - changed if index.known[name].ids]
    room_bytes = index.max_bytes - sum(found[name].size_bytes for name in stored)
    fitting: set[str] = set()
    for name in sorted(changed, key=found.__getitem__)[: max(MAX_FILES - len(stored), 0)]:
        is_utf_8 = name.encode(errors="ignore").decode() == name
        if is_utf_8 and (room_bytes := room_bytes - found[name].size_bytes) >= 0:
            fitting.add(name)
    return fitting


def _has_a_writer(fd: int) -> bool:
    """Linux refuses a read lease on a file that any process has open for writing."""
    try:
        # A writer that comes before the unlock would send us SIGIO, which kills. SIGURG does not.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False
