"""Restores the checkpoint folder of a script that saves and loads its checkpoints by itself."""

import fcntl
import os
import shutil
from pathlib import Path

from relight.training import calls
from relight.training.session import Checkpoint


def restored_folder(parent: str | os.PathLike[str]) -> Path:
    """Return a writable folder under `parent` with a copy of the newest checkpoint's files.

    The folder is empty if there is no checkpoint. The ranks on a node share it. Each attempt gets a
    new one, so the script never finds a file that a killed trainer left half written.
    """
    context = calls.context()
    attempts = Path(parent, context.run_id).absolute()
    attempts.mkdir(parents=True, exist_ok=True)
    folder, draft = attempts / f"attempt-{context.attempt}", attempts / "attempt-draft"
    with (attempts / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            for earlier in attempts.glob("attempt-*"):
                shutil.rmtree(earlier)
            draft.mkdir()
            if checkpoint := calls.restore():
                _copy(checkpoint, draft)
            draft.rename(folder)
    return folder


def _copy(checkpoint: Checkpoint, folder: Path) -> None:
    source = checkpoint.path
    # A checkpoint that was saved as a URL does not list its files.
    found = (file.relative_to(source) for file in source.rglob("*") if file.is_file())
    for name in checkpoint.files or found:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
