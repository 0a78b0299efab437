"""Finds what would stop a valid job from starting, before a run is created for it.

`model` validates the job's fields. This module compares them with this machine: its files,
installed packages and environment variables. It compiles the user's code, but never runs it.
"""

import json
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from relight.errors import JobError
from relight.job import reading, withholding
from relight.job.model import Job
from relight.job.reference import Reference
from relight.job.requirements import requirements
from relight.wording import did_you_mean

_is_checked = ContextVar("is_checked", default=False)


@contextmanager
def checked(job: Job) -> Iterator[None]:
    """Check the job before any server starts. A flow that runs inside the block skips its check."""
    check_job(job)
    token = _is_checked.set(True)
    try:
        yield
    finally:
        _is_checked.reset(token)


def check_job(job: Job) -> None:
    """Raise JobError if the job cannot start from this machine."""
    if _is_checked.get():
        return
    job = job.anchored(Path.cwd())
    folder, is_local = Path(job.working_dir or "."), job.cluster == "local"
    uses_our_packages = is_local and not job.pip
    for field, reference, on_nodes in _references(job):
        if file := reference.file:
            _check_exists(field, file)
            if on_nodes and not is_local and not _is_inside(file, folder):
                raise JobError(
                    f"{field}: {file} is outside working_dir ({folder}), so the cluster's nodes "
                    "would not get it. Set working_dir to a folder that holds it."
                )
        elif not os.path.isdir(folder):
            break
        elif reference.kind == "program":
            if uses_our_packages and not shutil.which(reference.source, path=job.env.get("PATH")):
                raise JobError(
                    f"{field}: there is no program {reference.source} on the PATH. "
                    f"For a file in this folder, write ./{reference.source}."
                )
        else:
            must_exist = uses_our_packages or not on_nodes
            file = _module_file(field, reference.source, job, must_exist=must_exist)
            if not file and reference.kind == "module":
                _check_not_mistyped(field, reference.source, folder)
        if file and reference.kind == "program":
            if not os.access(file, os.X_OK):
                raise JobError(f"{field}: {file} is not executable. Run `chmod +x` on it.")
        elif file and not (reference.kind == "module" and file.name == "__init__.py"):
            _check_compiles(field, file)
    if not os.path.isdir(folder):
        raise JobError(f"working_dir: {folder} is not a folder. Create it, or correct the path.")
    if is_local and job.workers.per_node and job.workers.sizes[0] > job.workers.per_node:
        raise JobError(
            f"workers: {job.workers.sizes[0]} workers at {job.workers.per_node} a node need "
            "several nodes. Raise workers.per_node, or set `cluster` to a Ray that has them."
        )
    if unset := [name for name in job.secrets if name not in os.environ]:
        raise JobError(f"secrets: {', '.join(unset)} is not set here. Export it, and start again.")
    if uses_our_packages and job.backend != "none" and not job.is_script and not find_spec("torch"):
        raise JobError(
            "The process group needs torch, which is not installed. "
            "Run `pip install 'relight[torch]'`, or set `backend: none`."
        )
    if job.datasets and not all(map(find_spec, ("numpy", "pandas", "pyarrow"))):
        raise JobError("datasets needs Ray Data. Run `pip install 'relight[data]'`.")
    if job.sweep and not find_spec("optuna"):
        raise JobError("A sweep needs Optuna. Run `pip install 'relight[sweep]'`.")
    requirements(job)


def check_code(job: Job) -> None:
    """Make only the checks that hold on any machine, for a job that will run elsewhere."""
    blank = Job(entrypoint=job.entrypoint, cluster="auto")
    elsewhere = ("cluster", "secrets", "datasets", "callbacks", "sweep")
    check_job(job.model_copy(update={field: getattr(blank, field) for field in elsewhere}))


def lacks_code(job: Job) -> bool:
    """Return whether this machine lacks the entry point's file, or else the working folder.

    The working folder counts only if the entry point is not a file.
    """
    file = Reference.parse(job.entrypoint).file
    return not os.path.exists(file or job.working_dir or ".")


def is_job_with_secrets(content: bytes) -> bool:
    """Return whether this is the content of a job file that has a secret in plain text."""
    with suppress(ValueError):
        text = content.decode(json.detect_encoding(content))
        if "entrypoint" in text and len(content) <= reading.MAX_BYTES:
            fields = reading.typed(reading.parse(text))
            return isinstance(fields, dict) and str(withholding.withheld(fields)) != str(fields)
    return False


def _references(job: Job) -> Iterator[tuple[str, Reference, bool]]:
    """Yield each field that names code, its reference, and whether the nodes need that code."""
    yield "entrypoint", Reference.parse(job.entrypoint), True
    for name, spec in job.dataset_specs.items():
        yield f"datasets.{name}", Reference.parse(spec.load), True
    if job.evaluate:
        yield "evaluate.entrypoint", Reference.parse(job.evaluate.entrypoint), True
    for text in job.callbacks:
        yield "callbacks", Reference.parse(text), False


def _check_exists(field: str, file: Path) -> None:
    if not os.path.isfile(file):
        others = file.parent.glob("*.py") if os.path.isdir(file.parent) else ()
        hint = did_you_mean(file.name, (other.name for other in others)) or " Correct the path."
        raise JobError(f"{field}: there is no file {file}.{hint}")


def _check_not_mistyped(field: str, module: str, folder: Path) -> None:
    """Raise JobError if a package in the working folder lacks the module that `-m` names."""
    *packages, name = module.split(".")
    package = folder.joinpath(*packages)
    if packages and package.is_dir() and not PathFinder.find_spec(name, [str(package)]):
        hint = did_you_mean(name, (file.stem for file in package.glob("*.py")))
        raise JobError(f"{field}: there is no module {module} in {folder}.{hint}")


def _is_inside(file: Path, folder: Path) -> bool:
    return file.is_relative_to(folder) or file.resolve().is_relative_to(folder.resolve())


def _module_file(field: str, module: str, job: Job, *, must_exist: bool) -> Path | None:
    """Return the module's source file, if it can be found without importing its packages."""
    top, *inner = module.split(".")
    folder = Path(job.working_dir or ".")
    paths = [str(folder / path) for path in ["", *job.env.get("PYTHONPATH", "").split(os.pathsep)]]
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(top, paths)
    if must_exist and not (spec and spec.origin) and top != "__main__":
        spec = find_spec(top) or spec  # a folder with no __init__.py hides no installed package
    if spec is None and must_exist:
        raise JobError(
            f"{field}: there is no module {top}, in {folder} or installed. "
            "Install it, or name a file as FILE.py:FUNC."
        )
    for part in inner:
        locations = spec and spec.submodule_search_locations
        # A missing submodule is not an error, since its package may create it on import.
        spec = PathFinder.find_spec(part, list(locations)) if locations else None
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _check_compiles(field: str, file: Path) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(file.read_bytes(), file, "exec", dont_inherit=True)
    except SyntaxError as error:
        where = f"{file}, line {error.lineno}" if error.lineno else file
        code = f"\n    {error.text.strip():.200}" if error.text else ""
        raise JobError(f"{field}: {type(error).__name__} in {where}: {error.msg}{code}") from None
    except (OSError, ValueError, RecursionError, MemoryError) as error:
        raise JobError(f"{field}: cannot compile {file}: {error}") from None
