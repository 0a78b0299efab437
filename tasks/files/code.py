"""The job's code as it is when the controller starts, which is what all of its attempts run."""

from __future__ import annotations

import heapq
import io
import os
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import xxhash

from relight.schema.errors import JobError
from relight.schema.job.model import Job
from relight.schema.job.reference import Reference
from relight.tasks.files.ignoring import IGNORE_FILES, NEVER_SENT, Rules
from relight.tasks.protocol.messages import CodeBundle

MAX_CODE_BYTES = 256 << 20
MAX_SOURCE_BYTES = 64 << 20
MAX_ENTRIES = 50_000
"""How many entries are looked at, in the search for sources and behind each link."""
MAX_OTHER_BYTES, MAX_OTHER_FILES = 16 << 20, 1_000
"""What is stored of a folder that is used in place, beside its sources. It may hold any amount."""


@dataclass(frozen=True, slots=True)
class Code:
    bundle: CodeBundle
    kept_back: dict[Path, str]
    """What the nodes of a cluster are not sent, each with the reason."""
    paths: Collection[Path] = ()
    """What to store with the run. This and the next two are for `provenance`."""
    links: dict[str, str] = field(default_factory=dict)
    is_whole: bool = True

    @property
    def hash(self) -> str:
        """The hash of the Python sources."""
        digest = xxhash.xxh3_128()
        for name, source in sorted(self.bundle.sources.items()):
            digest.update(b"%b\0%d\0%b" % (os.fsencode(name), len(source), source))
        return digest.hexdigest()


def read_code(job: Job, *, is_sent: bool = False) -> Code:
    """Read the job's folder. A local run uses it in place, unless it `is_sent` all the same."""
    root, rules = Path(job.working_dir or ""), Rules(Path(job.storage))
    entry = Reference.parse(job.entrypoint)
    script = entry.file if entry.kind != "program" else None
    folders = [root, *([script.parent] if script and not script.is_relative_to(root) else [])]
    try:
        found = list(_search(folders, rules))
        sources = _sources(root, script, found)
        if job.cluster == "local" and not is_sent:
            return _in_place(root, sources, found)
        contents = _Contents(root)
        contents.collect(rules, entry.file)
        bundle = CodeBundle(sources, contents.zipped(), contents.links)
        return Code(bundle, contents.kept_back, contents.paths, contents.links)
    except OSError as error:
        raise JobError(
            f"working_dir: cannot read {error.filename}: {error.strerror}. "
            "Make it readable, or list it in .relightignore."
        ) from None


def _sources(root: Path, entry: Path | None, found: Sequence[Path]) -> dict[str, bytes]:
    """The Python files, by their path from the working folder."""
    sources, room_bytes = {}, MAX_SOURCE_BYTES
    for file in (*([entry] if entry else []), *(f for f in found if f.suffix == ".py")):
        with suppress(OSError):
            if file.is_file() and (size_bytes := file.stat().st_size) <= room_bytes:
                sources[os.path.relpath(file, root)] = file.read_bytes()
                room_bytes -= size_bytes
    return sources


def _in_place(root: Path, sources: dict[str, bytes], found: Sequence[Path]) -> Code:
    """Describe a folder that is used in place. Its sources and nearby small files are stored."""
    ours = [path for path in found if path.is_relative_to(root)]
    links = {path for path in ours if path.is_symlink() and path.is_dir()}
    others = [
        path
        for path in ours
        if path.suffix != ".py" and (path.name[0] != "." or path.name in IGNORE_FILES)
        if links.isdisjoint((path, *path.parents))
    ]
    paths = {root / name for name in sources if not name.startswith("../")}
    room_bytes = MAX_OTHER_BYTES
    for path in sorted(others[:MAX_OTHER_FILES], key=_size):
        if (room_bytes := room_bytes - _size(path)) >= 0:
            paths.add(path)
    targets = {str(link.relative_to(root)): _target(link, root) for link in sorted(links)}
    return Code(CodeBundle(sources), {}, paths, targets, paths.issuperset(others))


def _search(folders: list[Path], rules: Rules) -> Iterator[Path]:
    """Files, and links to folders. Folders of data come last, so that they cannot use it up."""
    waiting, room = [(0, folder, rules) for folder in sorted(folders)], MAX_ENTRIES
    while waiting and room > 0:
        levels_without_code, folder, rules = heapq.heappop(waiting)
        with suppress(OSError), os.scandir(folder) as listing:
            entries, rules = list(islice(listing, MAX_ENTRIES // 10)), rules.inside(folder)
            room -= len(entries)
            files = sorted(e.name for e in entries if os.path.isfile(e))
            sources = [name for name in files if name.endswith(".py")]
            # One more than can be stored shows that some are left out.
            others = [name for name in files if not name.endswith(".py")][: MAX_OTHER_FILES + 1]
            paths = (folder / name for name in (*sources, *others))
            yield from (path for path in paths if not rules.keeps_back(path))
            for inner in (Path(e) for e in entries if e.name[0] != "." and os.path.isdir(e)):
                with suppress(OSError):
                    yield from [inner] * inner.is_symlink()
                    if not (rules.keeps_back(inner) or _is_loop(inner)):
                        levels = 0 if sources else levels_without_code + 1
                        heapq.heappush(waiting, (levels, inner, rules))


@dataclass
class _Contents:
    """What the nodes of a cluster get of the working folder."""

    root: Path
    paths: set[Path] = field(default_factory=set)
    links: dict[str, str] = field(default_factory=dict)
    kept_back: dict[Path, str] = field(default_factory=dict)

    def collect(self, rules: Rules, entry: Path | None) -> None:
        linked: list[tuple[Path, Rules]] = []
        self.paths = {*self._walk(self.root, rules, linked), *([entry] if entry else [])}
        if (room_bytes := MAX_CODE_BYTES - sum(map(_size, self.paths))) < 0:
            raise JobError(
                f"working_dir {self.root} holds {MAX_CODE_BYTES - room_bytes >> 20} MiB, and at "
                f"most {MAX_CODE_BYTES >> 20} are sent to the nodes. List large files, such as "
                f"{max(self.paths, key=_size).relative_to(self.root)}, in .relightignore."
            )
        # A node that lacks a link's folder gets a copy, if there is room for one.
        for link, inner_rules in linked:
            behind = list(islice(self._walk(link, inner_rules, linked), MAX_ENTRIES))
            if len(behind) < MAX_ENTRIES and (size_bytes := sum(map(_size, behind))) <= room_bytes:
                self.paths |= {link, *behind}
                room_bytes -= size_bytes
            else:
                self.kept_back[link] = (
                    f"it is a link to {link.resolve()}, which is too large to copy"
                )

    def zipped(self) -> bytes:
        with zipfile.ZipFile(data := io.BytesIO(), "w", strict_timestamps=False) as archive:
            for path in sorted(self.paths):
                archive.write(path, path.relative_to(self.root))
                # A zip's own times are local, and in steps of 2 s.
                archive.filelist[-1].comment = b"%d" % path.stat().st_mtime_ns
        return data.getvalue()

    def _walk(self, folder: Path, rules: Rules, linked: list[tuple[Path, Rules]]) -> Iterator[Path]:
        """Files and folders. Links to folders are not entered, but added to `linked`."""
        rules = rules.inside(folder)
        for path in folder.iterdir():
            if reason := rules.keeps_back(path):
                self.kept_back[path] = reason
            if path.is_symlink() and path.is_dir():
                self.links[str(path.relative_to(self.root))] = _target(path, self.root)
                if not (reason or _is_loop(path)):
                    linked.append((path, rules))
            elif path.is_dir() and not reason:
                yield path
                yield from self._walk(path, rules, linked)
            elif _is_empty_folder(path) or (path.is_file() and not reason):
                yield path


def _target(link: Path, root: Path) -> str:
    """Relative if it lies in the working folder, so that it leads into a copy of that."""
    target = link.resolve()
    if target.is_relative_to(root.resolve()):
        return os.path.relpath(target, link.parent.resolve())
    written = link.readlink()  # a mount may be reached through another link on each machine
    return str(written if written.is_absolute() else target)


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):  # another run may be writing in this folder
        return path.stat().st_size if path.is_file() else 0
    return 0


def _is_empty_folder(path: Path) -> bool:
    """An ignored `out/` is still there for a script to write into."""
    with suppress(OSError), os.scandir(path) as entries:
        return path.name not in NEVER_SENT and not any(entries)
    return False


def _is_loop(folder: Path) -> bool:
    return folder.is_symlink() and any(folder.samefile(parent) for parent in folder.parents)
