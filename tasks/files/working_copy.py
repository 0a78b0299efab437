"""A node's copy of the working folder: what trainers change in it is stored with the run.

Its index lies beside it, so any process on the node can tell what is not stored yet, and store it.
"""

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

from relight.schema import bounds
from relight.schema.errors import CheckpointDamaged, StorageError
from relight.schema.run import File
from relight.storage import outputs, paths, transfer
from relight.storage.code import extract
from relight.storage.outputs import Left, Manifest, Version
from relight.storage.store import Store
from relight.storage.threads import each
from relight.tasks.files.index import Index, Known, Stamp, scan
from relight.training.session import Context

WORKING_DIR = "working_dir"
TRANSFERS = 4
OPEN_BYTES_PER_S = 1 << 20
"""A file that has been open for writing for `OPEN_FILE_S`, and a second more for each of these, is
a log and not a half-written checkpoint. It is then stored as far as it goes."""

_Uploaded = dict[str, tuple[Version, Known]]


class WorkingCopy:
    def __init__(self, scratch: Path) -> None:
        self.folder = scratch / WORKING_DIR
        self._scratch, self._index_file = scratch, scratch / "index.json"
        self._open_since: dict[str, float] = {}

    def unpack(
        self, archive: bytes, links: Mapping[str, str], run_url: str, max_bytes: int
    ) -> None:
        """Make the copy, unless another worker on the node has."""
        with self._locked():
            if not self._index_file.exists():
                shutil.rmtree(self.folder, ignore_errors=True)
                extract(archive, links, self.folder)
                index = Index(run_url=run_url, copy_id=uuid.uuid4().hex, max_bytes=max_bytes)
                index.known = {name: Known(stamp=at) for name, at in scan(self.folder).items()}
                index.shipped = frozenset(index.known)
                self._write(index)

    def is_of(self, run_url: str) -> bool:
        return self._index_file.exists() and self._read().run_url == run_url

    def has_unstored_files(self) -> bool:
        return self._index_file.exists() and bool(self._read().changed(scan(self.folder)))

    def store(self, run_store: Store) -> Left | None:
        """Store what has changed, but for files that are being written. Returns what must stay."""
        with self._locked():
            index, found = self._read(), scan(self.folder)
            fitting = index.fitting(found, changed := index.changed(found))
            left = self._left({name: found[name] for name in changed - fitting})
            uploaded: _Uploaded = {}

            def upload(name: str) -> None:
                with suppress(FileNotFoundError):
                    if result := self._upload(run_store.at(paths.OUTPUTS), index, name):
                        uploaded[name] = result

            try:
                each(upload, fitting, TRANSFERS)
            finally:
                # An old checkpoint stays until the new one, which made it needless, is stored.
                is_behind = not all(map(index.hash_while_open, fitting - uploaded.keys()))
                deleted = set() if is_behind else index.known.keys() - found.keys()
                self._publish(run_store, index, uploaded, deleted, left)
            return left

    def restore(self, run_store: Store, context: Context) -> None:
        """Bring in what the other nodes have stored, once for each attempt."""
        with self._locked():
            index = self._read()
            if index.attempt == context.attempt:
                return
            index.rank, index.world_size = context.rank - context.local_rank, context.world_size
            failed_before: dict[Version, CheckpointDamaged] = {}
            # A node whose trainers have begun may replace a version while we fetch it.
            while failed := self._restore(run_store, index):
                for version in failed.keys() & failed_before.keys():
                    raise StorageError(
                        f"{version.name}, which an earlier attempt wrote, is damaged: "
                        f"{failed[version]}. Put it back, or delete that copy's folder."
                    )
                failed_before = failed
            index.attempt = context.attempt
            self._write_patiently(run_store, index)

    def _restore(self, run_store: Store, index: Index) -> dict[Version, CheckpointDamaged]:
        """Returns the versions that could not be had."""
        stored, found = outputs.read(run_store), scan(self.folder)
        wanted, unstored = stored.for_rank(index.rank), index.changed(found)
        for name in found.keys() - wanted.keys() - unstored:
            if index.known[name].ids or name in stored.deleted:  # another node has deleted it
                self._delete(name)
                del index.known[name]
        failed = {}

        def fetch(name: str) -> None:
            version, staging = wanted[name], self._scratch / f"incoming-{uuid.uuid4().hex}"
            equal = (v for v in stored.versions[name] if v.content.hash == version.content.hash)
            ids = tuple(each.content.name for each in equal)
            try:
                if name not in found or set(ids).isdisjoint(index.known[name].ids):
                    outputs.download(run_store, {name: version}, staging, self.folder)
                    found[name] = Stamp.of((self.folder / name).lstat())
                index.known[name] = Known(stamp=found[name], ids=ids)
            except CheckpointDamaged as error:
                failed[version] = error

        try:
            each(fetch, (n for n in wanted.keys() - unstored if self._has_room_for(n)), TRANSFERS)
        finally:
            self._write_patiently(run_store, index)
        return failed

    def _delete(self, name: str) -> None:
        (self.folder / name).unlink()
        with suppress(OSError):  # or `out/checkpoint-500` would stay, and look like a checkpoint
            for folder in Path(name).parents[:-2]:
                (self.folder / folder).rmdir()

    def _has_room_for(self, name: str) -> bool:
        """Not if this node has a folder of that name, or a file or link where it needs one."""
        path, folders = self.folder / name, [self.folder / up for up in Path(name).parents[:-1]]
        is_folder = path.is_dir() and not path.is_symlink()
        return not (is_folder or any(up.is_symlink() or up.is_file() for up in folders))

    def _upload(self, store: Store, index: Index, name: str) -> tuple[Version, Known] | None:
        path, id = self.folder / name, f"{index.copy_id}/{outputs.FILES}/{uuid.uuid4().hex}"
        content: File | None
        if is_link := stat.S_ISLNK((status := path.lstat()).st_mode):
            store.write(id, target := os.fsencode(self._portable_target(path)))
            content, is_open = transfer.describe(id, memoryview(target)), False
        else:
            with path.open("rb", buffering=0) as file:
                status, is_open = os.fstat(file.fileno()), _has_a_writer(file.fileno())
                if is_open and not self._is_log_due(name, status.st_size):
                    return None
                self._open_since.pop(name, None)
                content = transfer.describe_file(id, file.fileno(), status.st_size)
                is_idle = content and is_open and content.hash == index.hash_while_open(name)
                if (
                    not content
                    or is_idle
                    or not transfer.upload_file(store, content, file.fileno())
                ):
                    return None
        version = Version(
            name=name,
            content=content,
            rank=index.rank,
            world_size=index.world_size,
            attempt=index.attempt,
            mode=stat.S_IMODE(status.st_mode),
            mtime_ns=status.st_mtime_ns,
            is_link=is_link,
        )
        hash_while_open = content.hash if is_open else None
        return version, Known(stamp=Stamp.of(status), ids=(id,), hash_while_open=hash_while_open)

    def _portable_target(self, link: Path) -> str:
        """Another node's copy has another path."""
        if (target := link.readlink()).is_relative_to(self.folder):
            return os.path.relpath(target, link.parent)
        return os.readlink(link)

    def _is_log_due(self, name: str, size_bytes: int) -> bool:
        open_s = time.monotonic() - self._open_since.setdefault(name, time.monotonic())
        return open_s >= bounds.OPEN_FILE_S + size_bytes / OPEN_BYTES_PER_S

    def _publish(
        self,
        run_store: Store,
        index: Index,
        uploaded: _Uploaded,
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
            deleted=index.manifest.deleted | (deleted & index.shipped),
            left=left,
        )
        if manifest != index.manifest:
            outputs.publish(run_store, index.copy_id, manifest, obsolete)
            index.known |= {name: known for name, (_, known) in uploaded.items()}
            index.manifest = manifest
            self._write_patiently(run_store, index)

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

    def _read(self) -> Index:
        return Index.model_validate_json(self._index_file.read_bytes())

    def _write(self, index: Index) -> None:
        draft = self._index_file.with_suffix(".draft")
        draft.write_text(index.model_dump_json(), "utf-8")
        draft.replace(self._index_file)

    def _write_patiently(self, run_store: Store, index: Index) -> None:
        """Wait while the node's disk is full, as a download does."""
        run_store.writing_to(self._scratch)(lambda: self._write(index))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._scratch / "index.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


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
