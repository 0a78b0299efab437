"""Reads a job's `pip` field as `pip install -r` would read it in the working folder."""

import json
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from relight.errors import JobError
from relight.job.model import Job

_OPTION = re.compile(r"(-[rcef]|--(?:requirement|constraint|editable|find-links))[\s=]*(.+)")
_SHORT = {"--requirement": "-r", "--constraint": "-c", "--editable": "-e", "--find-links": "-f"}
_RELATIVE = re.compile(
    r"""(?:[\w.-]+(?P<named_extras>\[.*?\])?\s*@\s*(?=file:))? (?:file:)?
    (?P<path> \.[^\[;#]*? | \w[^\[;#@:]*? (?: /[^\[;#]*? | \.whl | \.tar\.gz | \.zip ) )
    (?P<extras>\[.*?\])? (?:\#egg=\S*)? (?P<rest> \s*;.* | \s+--.* )?""",
    re.VERBOSE,
)


class Local(NamedTuple):
    """A line that names a file or folder by a relative path, which a node's pip would not find."""

    option: str
    """The line's option: `-e`, `-f`, or an empty text."""
    path: Path
    extras: str = ""
    rest: str = ""

    def at(self, place: str) -> str:
        """Return the line with `place` as the location of its file or folder."""
        if self.option:
            return f"{self.option} {shlex.quote(place + self.extras)}{self.rest}"
        return f"{place}{self.extras}{self.rest}"


@dataclass
class Requirements:
    """The lines of all the files that the job names, with `-r` and `-c` includes expanded."""

    lines: list[str | Local] = field(default_factory=list)
    constraints: list[str | Local] = field(default_factory=list)


def requirements(job: Job) -> list[str]:
    """Return every line that pip reads for the job, constraints too, with this machine's paths."""
    found = read_requirements(job)
    lines = (*found.lines, *found.constraints)
    return [line if isinstance(line, str) else line.at(str(line.path)) for line in lines]


def read_requirements(job: Job) -> Requirements:
    """Read the requirements files here, since nodes install packages before they get any files."""
    root, found = Path(job.working_dir or "").absolute(), Requirements()
    seen: set[tuple[str, Path]] = set()

    def add(lines: list[str], folder: Path, into: list[str | Local]) -> None:
        for line in filter(None, (line.strip() for line in lines)):
            option, value = _split(line)
            if option not in ("-r", "-c"):
                into.append(_local(option, value, folder, root) or line)
            elif option == "-c" and ("://" in value or value.startswith("${")):
                into.append(line)
            elif (option, file := Path(os.path.abspath(folder / value))) not in seen:
                seen.add((option, file))
                add(_lines(file), file.parent, found.lines if option == "-r" else found.constraints)

    add([f"-r {job.pip}"] if isinstance(job.pip, str) else job.pip, root, found.lines)
    return found


def _split(line: str) -> tuple[str, str]:
    """Split a line into its option, if that option takes a path, and the unquoted rest."""
    if not (match := _OPTION.fullmatch(line)):
        return "", line
    return _SHORT.get(match[1], match[1]), re.sub(r"""^(["'])(.*)\1""", r"\2", match[2])


def _local(option: str, value: str, folder: Path, root: Path) -> Local | None:
    """Return a `Local` if the line names a file or a folder by a relative path.

    As in pip, a package's path is relative to the working folder, `root`. The path of `-f` is
    relative to the requirements file's `folder`, if it exists there.
    """
    if option and re.fullmatch(r"\w[\w.-]*(\[.*\])?", value):
        value = f"./{value}"
    if not (match := _RELATIVE.fullmatch(value)) or re.search(r"\s-", match["path"]):
        return None
    base = folder if option == "-f" and os.path.exists(folder / match["path"]) else root
    if os.path.exists(path := Path(os.path.abspath(base / os.path.expandvars(match["path"])))):
        extras = match["extras"] or match["named_extras"] or ""
        return Local(option, path, extras, match["rest"] or "")
    if option == "-f":  # pip only warns of a missing --find-links path
        return None
    raise JobError(f"pip: `{value}` names {path}, which is not there. Correct the path.")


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
