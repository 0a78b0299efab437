"""Builds the record of a run's code: its files without secrets, its git commit and its packages.

The claim stores this with the run, so that the run can be reproduced, or resumed on a machine that
lacks the working folder.
"""

import functools
import io
import json
import re
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pathspec

from relight.gate import MIN_SECRET_CHARS, MIN_UNUSUAL_CHARS
from relight.job.check import is_job_with_secrets
from relight.job.model import Job
from relight.job.reference import Reference
from relight.run.model import CodeInfo, File
from relight.runtime.files import git
from relight.runtime.files.code import Code
from relight.runtime.protocol import environment
from relight.storage.code import named

SECRET_FILES = pathspec.GitIgnoreSpec.from_lines(
    [
        *(".env", ".env.*", "*.env", ".envrc", "!.env.example", ".netrc", ".pypirc", ".npmrc"),
        *(".git-credentials", ".pgpass", ".aws/", ".azure/", ".ssh/", ".kube/", ".docker/"),
        *("credentials", "credentials.json", "secrets.*", "!secrets.py", "*.p12", "*.pfx"),
        *("kaggle.json", ".boto", ".s3cfg", "rclone.conf"),
    ]
)
PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----\s*(\\n)?[\w+/]")
SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".sh")
MAX_COMPRESSED_BYTES = 1 << 20
MAX_COMMENT_BYTES = 65_535
"""The links are listed in the zip's comment, which can be no longer."""


class Provenance(NamedTuple):
    info: CodeInfo
    contents: dict[File, bytes]
    """The contents of the files that `info` names, except those that are stored already."""
    withheld: tuple[str, ...] = ()
    """The files that are not stored because they hold a secret."""
    ignored: tuple[str, ...] = ()
    """The files that trainers get, but that are not stored because git ignores them."""
    problem: str | None = None
    """Why the run could not start from its stored code, if it could not."""


def of(job: Job, code: Code) -> Provenance:
    """Zip the job's code for storage, leaving out secrets and the files that git ignores."""
    root, secrets = Path(job.working_dir or ""), environment.secrets(job)
    commit, is_dirty = git.commit(root, Path(job.storage))
    info = CodeInfo(hash=code.hash, git_commit=commit, git_dirty=is_dirty)
    # A link to a file is stored as its target's content, so the target is checked too.
    behind = {path: path.resolve() for path in code.paths if path.is_symlink() and path.is_file()}
    try:
        ignored = git.ignored({*code.paths, *behind.values()}, root)
    except git.NoAnswer as error:
        problem = (
            "The run's code cannot be stored, as git must first say which files it ignores. "
            f"Make `git status` work in {root}: {error}"
        )
        return with_packages(Provenance(info, {}, problem=problem))
    ignored = {path for path in code.paths if {path, behind.get(path)} & ignored}
    # An ignored folder such as `out/` is stored empty, so that a script can write into it.
    ignored -= {path for path in ignored if path.is_dir() and path.parent not in ignored}
    withheld, is_whole = [], code.is_whole
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for path in sorted({*code.paths} - ignored):
            name = str(path.relative_to(root))
            try:
                content = b"" if path.is_dir() else path.read_bytes()
                known_as = {name, str(behind.get(path, name))}
                if not path.is_dir() and any(
                    is_secret(each, content, secrets) for each in known_as
                ):
                    withheld.append(name)
                else:
                    archive.writestr(_member(path, name), content)
            except (OSError, UnicodeError):  # A local run can do without an unreadable file.
                is_whole = False
        links = json.dumps(code.links, sort_keys=True).encode()
        has_all_links = len(links) <= MAX_COMMENT_BYTES
        archive.comment = links if has_all_links else b""
    zipped = named(data.getvalue(), ".zip")
    info = info.model_copy(update={"archive": zipped, "is_whole": is_whole and has_all_links})
    names = sorted(str(path.relative_to(root)) for path in ignored if not path.is_dir())
    found = Provenance(info, {zipped: data.getvalue()}, tuple(withheld), tuple(names))
    if (entry := Reference.parse(job.entrypoint).file) in ignored:
        problem = f"git ignores {entry}, so it cannot be stored. Run `git add --force` on it."
        found = found._replace(problem=problem)
    elif not has_all_links:
        problem = (
            f"{root} has {len(code.links)} links to folders, which is too many to store with the "
            "run's code. List the folder that holds them in .relightignore."
        )
        found = found._replace(problem=problem)
    return with_packages(found)


def with_packages(provenance: Provenance) -> Provenance:
    """Add the list of the packages that are installed here."""
    file = named(data := _installed(), ".txt")
    info = provenance.info.model_copy(update={"packages": file})
    return provenance._replace(info=info, contents=provenance.contents | {file: data})


def _member(path: Path, name: str) -> zipfile.ZipInfo:
    """Describe a file with no time and a plain mode, so that equal folders give equal archives."""
    status = path.stat()
    member = zipfile.ZipInfo(name.encode().decode() + "/" * path.is_dir())
    member.external_attr = (0o755 if status.st_mode & 0o100 else 0o644) << 16
    if status.st_size <= MAX_COMPRESSED_BYTES:
        member.compress_type = zipfile.ZIP_DEFLATED
    return member


def is_secret(name: str, content: bytes, secrets: Iterable[str]) -> bool:
    """Return whether the file's name or content shows that it holds a secret."""
    least = MIN_SECRET_CHARS if name.endswith(SETTINGS) else MIN_UNUSUAL_CHARS
    values = (secret.encode(errors="surrogateescape") for secret in secrets if len(secret) >= least)
    if name.endswith((".yaml", ".yml", ".json")) and is_job_with_secrets(content):
        return True
    is_key = PRIVATE_KEY.search(content) is not None
    return SECRET_FILES.match_file(name) or is_key or any(value in content for value in values)


@functools.cache
def _installed() -> bytes:
    versions: dict[str, str] = {}
    for fields in (package.metadata for package in metadata.distributions()):
        if fields and "Name" in fields:
            # Python imports the first one on the path.
            versions.setdefault(fields["Name"], fields["Version"])
    return "".join(
        f"{name}=={versions[name]}\n" for name in sorted(versions, key=str.lower)
    ).encode()
