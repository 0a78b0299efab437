"""What a slot is given beside the job: the user's code, and the environment."""

import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

import pathspec

from relight.schema import credentials
from relight.schema.errors import JobError
from relight.schema.job import Job
from relight.schema.reference import Reference

MAX_CODE_BYTES = 256 << 20
IGNORE_FILES = (".gitignore", ".relightignore")
NEVER_SENT = (".git", "__pycache__")
AWS_VARIABLES = tuple(
    f"AWS_{name}"
    for name in (
        *("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "REGION", "DEFAULT_REGION"),
        *("ENDPOINT_URL", "ENDPOINT_URL_S3", "EC2_METADATA_DISABLED"),
    )
)

Rules = list[tuple[Path, pathspec.GitIgnoreSpec]]


def pack(job: Job) -> bytes:
    """The working folder as a zip, less ignored files, virtual environments and stored runs."""
    root = Path(job.working_dir or "")
    entry = Reference.parse(job.entrypoint).file
    files = {*_files(root, [], Path(job.storage)), *([entry] if entry else [])}
    if (size_bytes := sum(file.stat().st_size for file in files)) > MAX_CODE_BYTES:
        largest = max(files, key=lambda file: file.stat().st_size).relative_to(root)
        raise JobError(
            f"working_dir {root} holds {size_bytes >> 20} MiB, and at most {MAX_CODE_BYTES >> 20} "
            f"are sent to the nodes. List large files, such as {largest}, in .relightignore."
        )
    with zipfile.ZipFile(data := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for file in sorted(files):
            archive.write(file, file.relative_to(root))
    return data.getvalue()


def environment(job: Job) -> dict[str, str]:
    """The secrets, and what storage needs. These travel in memory only."""
    names = [*job.secrets, *AWS_VARIABLES, *credentials.referenced(job.storage_options)]
    return {name: os.environ[name] for name in names if name in os.environ}


def secrets(job: Job) -> tuple[str, ...]:
    """The values to hide if a trainer prints them, longest first as one may hold another."""
    names = [*job.secrets, "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
    values = {os.environ[name] for name in names if name in os.environ}
    values |= {value for _, value in credentials.variables(credentials.reveal(job.storage_options))}
    return tuple(sorted(values, key=len, reverse=True))


def _files(folder: Path, rules: Rules, storage: Path) -> Iterator[Path]:
    for name in IGNORE_FILES:
        if (folder / name).is_file():
            lines = (folder / name).read_text("utf-8-sig", "replace").splitlines()
            rules = [*rules, (folder, pathspec.GitIgnoreSpec.from_lines(lines))]
    for path in folder.iterdir():
        if path.name in NEVER_SENT or path == storage or _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (path / "pyvenv.cfg").exists() and not _is_loop(path):
            yield from _files(path, rules, storage)


def _is_ignored(path: Path, rules: Rules) -> bool:
    for base, spec in reversed(rules):
        name = f"{path.relative_to(base)}{'/' if path.is_dir() else ''}"
        if (ignored := spec.check_file(name).include) is not None:
            return ignored
    return False


def _is_loop(folder: Path) -> bool:
    return folder.is_symlink() and any(folder.samefile(parent) for parent in folder.parents)
