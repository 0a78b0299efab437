"""Unpacks the working folder that the owner has sent to a node."""

import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path


def extract(archive: bytes, links: Mapping[str, str], folder: Path) -> None:
    """A link stays a link if the node has its folder. Otherwise the copy that was sent serves."""
    folder.mkdir()
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        behind: dict[str | None, list[zipfile.ZipInfo]] = {link: [] for link in (None, *links)}
        for member in files.infolist():
            path = Path(member.filename)
            link = next((str(p) for p in (path, *path.parents) if str(p) in links), None)
            behind[link].append(member)
        for link, members in behind.items():
            if link:
                place = folder / link
                if folder.resolve() not in (place.parent.resolve() / place.name).parents:
                    continue  # it lies behind another link, which has stayed one
                place.parent.mkdir(parents=True, exist_ok=True)
                if os.path.lexists(place):
                    continue
                if (place.parent / links[link]).is_dir():
                    place.symlink_to(links[link])
                    continue
            for member in members:
                mode, mtime_ns = member.external_attr >> 16 & 0o777, int(member.comment)
                os.chmod(extracted := files.extract(member, folder), mode | 0o700 * member.is_dir())
                os.utime(extracted, ns=(mtime_ns, mtime_ns))
