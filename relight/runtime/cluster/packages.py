"""A job's own packages, which Ray installs once on each node as a runtime environment."""

import io
import math
import re
import zipfile
from pathlib import Path
from typing import Any

import xxhash

from relight.errors import Error, JobError
from relight.gate import conceal
from relight.job.model import Job
from relight.job.requirements import Local, read_requirements
from relight.runtime.cluster.private_requirements import without_variable_logins
from relight.runtime.files.code import files_to_send
from relight.runtime.files.provenance import is_secret
from relight.runtime.protocol import environment
from relight.runtime.trainer.sources import SENT_PROJECT

MAX_LINES = 15
ON_THE_NODE = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"
"""The folder in which a node's pip finds the files that are sent with the environment."""


def runtime_env(job: Job) -> dict[str, Any]:
    """Return the Ray runtime environment that installs the job's `pip` packages.

    Its `working_dir`, if it has one, is a zip of the files that pip needs from this machine.
    """
    found, root = read_requirements(job), Path(job.working_dir or "")
    if not found.lines:
        return {}
    files: dict[str, bytes] = {}

    def written(line: str | Local) -> str:
        if isinstance(line, str):
            return line
        if job.cluster == "local":
            return line.at(str(line.path))
        if line.path.is_file():
            needed = [line.path]
        elif line.option == "-f":
            needed = sorted(filter(Path.is_file, line.path.iterdir()))
        else:
            needed = _project_files(line.path, job)
        files.update({_sent_name(file, root): file.read_bytes() for file in needed})
        return line.at(f"{ON_THE_NODE}/{_sent_name(line.path, root)}")

    lines = list(map(written, found.lines))
    if found.constraints:
        constraints = list(map(written, found.constraints))
        plain = map(without_variable_logins, constraints)
        if line := next((line for line in plain if conceal(line) != line), None):
            raise JobError(
                f"pip: the constraint `{conceal(line)}` holds a secret, which Ray would record. "
                "Move the line to the requirements, or write the secret as a ${VARIABLE} that "
                "is set on the nodes."
            )
        files["relight-constraints.txt"] = "\n".join(constraints).encode()
        lines.append(f"-c {ON_THE_NODE}/relight-constraints.txt")
    config = {"setup_timeout_seconds": math.ceil(job.failure.start_timeout_s)}
    if not files:
        return {"pip": lines, "config": config}
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    # Ray reuses an environment with the same lines even if the files differ, so add their hash.
    lines.append(f"# {xxhash.xxh3_128_hexdigest(data.getvalue())}")
    return {"pip": lines, "config": config, "working_dir": data.getvalue()}


def _project_files(folder: Path, job: Job) -> list[Path]:
    """List a project's files, except those with secrets: Ray keeps what it is sent.

    Trainers still get those files, with the job's code.
    """
    secrets = environment.secrets(job)
    return [
        file
        for file in files_to_send(folder, job)
        if not is_secret(str(file.relative_to(folder)), file.read_bytes(), secrets)
    ]


def _sent_name(path: Path, root: Path) -> str:
    """Return the file's name in the zip. It is never at the top, which Ray puts on `sys.path`."""
    if path.is_relative_to(root):
        return str(SENT_PROJECT / path.relative_to(root))
    return f"relight-elsewhere{path}"


def install_failure(death: BaseException) -> Error | None:
    """Return an error with the end of pip's output, if a failed install stopped the actor."""
    if "RuntimeEnvSetupError" not in (text := str(death)):
        return None
    output = re.split(r"Last \d+ lines of stdout:", text)[-1]
    lines = [line.strip() for line in output.splitlines() if line.strip()][-MAX_LINES:]
    first = next((line for line in lines if line.lower().startswith("error")), lines[-1])
    message = f"with the job's `pip` packages: {first}\n" + "\n".join(lines)
    return Error("InstallFailed", message, "start")
