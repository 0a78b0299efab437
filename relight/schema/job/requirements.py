"""A job's `pip` field as lines that pip can read on any node."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from relight.schema.errors import JobError
from relight.schema.job.model import Job

_INCLUDE = re.compile(r"(?:-r|--requirement)[\s=]*(.+)")


def requirements(job: Job) -> list[str]:
    """Files are read here, as the nodes build the environment before they are sent any."""
    lines = [f"-r {job.pip}"] if isinstance(job.pip, str) else job.pip
    return list(_written_out(lines, Path(job.working_dir or ""), set()))


def _written_out(lines: list[str], folder: Path, seen: set[Path]) -> Iterator[str]:
    for line in filter(None, (line.strip() for line in lines)):
        if not (include := _INCLUDE.fullmatch(line)):
            yield line
        elif (file := (folder / include[1]).resolve()) not in seen:
            seen.add(file)
            yield from _written_out(_lines(file), file.parent, seen)


def _lines(file: Path) -> list[str]:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise JobError(
            f"pip: cannot read {file}: {error.strerror}. Name a requirements file, or give a "
            "list of packages, as in `pip: [timm==1.0.15]`."
        ) from None
    text = "\n".join(data.decode(json.detect_encoding(data), "replace").splitlines())
    return re.sub(r"(?m)(^|\s)#.*$", "", text).replace("\\\n", " ").split("\n")
