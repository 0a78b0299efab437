"""Stores and reads the code of a run or a model: a zip of its folder, and its list of packages.

The code is stored when a run is submitted or claimed, and copied when a model is promoted. Each
file is named by its hash, so a run stores it once however often the run is resumed.
"""

import io
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from relight.errors import CheckpointDamaged, Refused
from relight.run.model import CodeInfo, File, Run, inside
from relight.storage import paths, transfer
from relight.storage.store import Store

PACKAGES = "relight-packages.txt"
"""The file name under which `fetch --code` writes the list of packages."""


def folder_of(storage: Store, run: Run) -> Store:
    """Return the folder that holds the run's code. A trial uses the folder of its sweep."""
    return storage.at((run.code and run.code.sweep) or run.run_id).at(paths.CODE)


def named(data: bytes, suffix: str) -> File:
    """Describe the data as a file whose name is its hash followed by `suffix`."""
    file = transfer.describe("code", memoryview(data))
    return file.model_copy(update={"name": file.hash + suffix})


def store(folder: Store, contents: Mapping[File, bytes]) -> None:
    """Upload the files that the folder does not hold yet."""
    sizes = folder.sizes() if contents else {}
    new = (file for file in contents if sizes.get(file.name) != file.size_bytes)
    transfer.upload(folder, "", {file.name: memoryview(contents[file]) for file in new})


def copy(source: Store, code: CodeInfo, target: Store) -> None:
    sizes = target.sizes()
    transfer.copy(source, [file for file in files_of(code) if file.name not in sizes], target)


def files_of(code: CodeInfo | None) -> list[File]:
    return list(filter(None, (code.archive, code.packages))) if code else []


def read(source: Store, file: File) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        transfer.download(source, "", [file], Path(folder))
        return Path(folder, file.name).read_bytes()


def unpack(source: Store, code: CodeInfo | None, folder: Path) -> None:
    """Download the code's archive and extract it into `folder`."""
    if not (code and code.archive):
        raise Refused(
            f"No code is stored in {source.url}. Either an earlier relight made that run, or git "
            "could not say which of its files are ignored."
        )
    with (
        _reporting_damage(source),
        zipfile.ZipFile(io.BytesIO(data := read(source, code.archive))) as files,
    ):
        links = json.loads(files.comment or b"{}")
        if not (isinstance(links, dict) and all(isinstance(to, str) for to in links.values())):
            raise ValueError("its list of links cannot be read")
        extract(data, links, folder)


def checksums(source: Store, code: CodeInfo | None) -> dict[str, int]:
    """Read the CRC of each file in the archive, by name."""
    if not (code and code.archive):
        return {}
    with (
        _reporting_damage(source),
        zipfile.ZipFile(io.BytesIO(read(source, code.archive))) as files,
    ):
        return {member.filename: member.CRC for member in files.infolist() if not member.is_dir()}


def packages(source: Store, code: CodeInfo | None) -> dict[str, str]:
    """Return the version of each package that was installed, by name."""
    lines = read(source, code.packages).decode().splitlines() if code and code.packages else ()
    return {name: version for name, _, version in (line.partition("==") for line in lines)}


def extract(
    archive: bytes, links: Mapping[str, str], folder: Path, only: Collection[str] | None = None
) -> None:
    """Unzip the archive into `folder`, or only the members that are named in `only`.

    `links` maps each symlinked folder to its target. The link is recreated if the target exists on
    this node, and otherwise the archive's copy of its files is extracted. Nothing is written
    through a link. Raises ValueError if a name could lead out of `folder`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    folder = folder.resolve()
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        members_by_link: dict[str | None, list[zipfile.ZipInfo]] = {None: []}
        members_by_link |= {inside(link): [] for link in links}
        for member in (m for m in files.infolist() if only is None or m.filename in only):
            path = Path(inside(member.filename.removesuffix("/")))
            link = next((str(p) for p in (path, *path.parents) if str(p) in links), None)
            members_by_link[link].append(member)
        for link, members in members_by_link.items():
            if link:
                if not _has_no_symlinks((place := folder / link).parent):
                    continue  # it is inside another link, which was recreated
                place.parent.mkdir(parents=True, exist_ok=True)
                if os.path.lexists(place):
                    continue
                if (place.parent / links[link]).is_dir():
                    place.symlink_to(links[link])
                    continue
            for member in members:
                if not _has_no_symlinks(folder / member.filename):
                    raise ValueError(f"{member.filename!r} lies behind a link")
                mode = member.external_attr >> 16 & 0o777
                os.chmod(extracted := files.extract(member, folder), mode | 0o700 * member.is_dir())
                if member.comment:
                    os.utime(extracted, ns=(int(member.comment),) * 2)


def _has_no_symlinks(path: Path) -> bool:
    """Return whether the path is free of symlinks."""
    return os.path.realpath(path) == str(path)


@contextmanager
def _reporting_damage(source: Store) -> Iterator[None]:
    """Raise `CheckpointDamaged` for a malformed archive, which can still match its hash."""
    try:
        yield
    except (ValueError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        raise CheckpointDamaged(
            f"The code in {source.url} is damaged: {error}. Get it from its own repository."
        ) from None
