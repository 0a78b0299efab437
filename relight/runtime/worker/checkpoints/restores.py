"""The worker's side of a restore: it fetches and checks files, into a folder for one attempt.

`State` needs this only for the files that no worker on its node has in memory.
"""

import pickle
import shutil
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

import xxhash

from relight.errors import CheckpointDamaged
from relight.run.model import File
from relight.runtime.files.scratch import Scratch
from relight.runtime.protocol.messages import Source
from relight.runtime.worker.checkpoints import peers
from relight.storage import pieces, transfer
from relight.storage.store import Store


class Restores:
    def __init__(self, storage: Store, scratch: Scratch, attempt: int) -> None:
        self.upload_ended = threading.Event()
        self._storage, self._scratch = storage, scratch
        self._failed_peers: set[bytes] = set()
        self._folder = scratch.path / f"attempt-{attempt}"

    def fetch(
        self, which: str, source: Source, names: Collection[str] | None, gone: threading.Event
    ) -> Path:
        """Return a folder with the files. A wait for their upload ends if the trainer is `gone`."""
        folder = self._folder / which
        if source.folder is None:
            store = self._storage.elsewhere(source.url)
            files = self._survey(store, which)
        else:
            store, files = pieces.WholeFiles(self._storage.at(source.folder)), list(source.files)
        wanted = None if names is None else set(names)
        files = [file for file in files if wanted is None or file.name in wanted]

        def missing() -> list[File]:
            return [file for file in files if not (folder / file.name).exists()]

        if folder.exists() and not missing():
            return folder
        # Ranks that want the same files fetch them once, and others fetch theirs side by side.
        request = repr([file.name for file in files]).encode()
        with self._scratch.locked(xxhash.xxh3_64_hexdigest(request)):
            if not (source.is_stored and store.is_local):
                self._ask_peers(source, missing(), folder)
            while missing() and not (source.is_stored or self.upload_ended.wait(0.05)):
                if gone.is_set():
                    return folder
            try:
                transfer.download(store, "", missing(), folder)
            except CheckpointDamaged:
                # If the damaged file is shared, only memory can still save the run.
                self._ask_peers(source, missing(), folder)
                if missing():
                    raise
        return folder

    def clear_earlier(self) -> None:
        for folder in self._scratch.path.glob("attempt-*"):
            if folder != self._folder:
                shutil.rmtree(folder, ignore_errors=True)

    def _survey(self, store: Store, which: str) -> list[File]:
        """List and hash a URL's files, once for all of the node's ranks and calls."""
        listing = self._folder / f"{which}.files"
        with self._scratch.locked("survey"):
            if not listing.exists():
                self._folder.mkdir(exist_ok=True)
                draft = listing.with_suffix(".draft")
                draft.write_bytes(pickle.dumps(transfer.survey(store)))
                draft.rename(listing)
            files: list[File] = pickle.loads(listing.read_bytes())
        return files

    def _ask_peers(self, source: Source, files: Sequence[File], folder: Path) -> None:
        """Fetch from the workers that hold the files. The caller gets the rest from storage."""
        for holder in (each for each in source.holders if each.stamp not in self._failed_peers):
            held = (f for f in files if f.name in holder.extents and not (folder / f.name).exists())
            contents = ((file, peers.read(holder, file.name)) for file in held)
            try:
                transfer.receive(self._storage, contents, folder)
            except CheckpointDamaged:
                self._failed_peers.add(holder.stamp)
