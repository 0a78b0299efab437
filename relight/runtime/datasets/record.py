"""What a checkpoint holds about a dataset: its epoch, and the ids that were consumed in it."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from relight.training.session import Checkpoint

Consumed = Mapping[int, Sequence[bytes]]
"""Parquet files of the consumed keys, by epoch. There are two epochs if a rank was ahead."""


class Progress(NamedTuple):
    id_column: str
    epoch: int
    """The first epoch that a rank had not finished."""


def folder(name: str) -> str:
    return f"_datasets/name={quote(name, safe='')}/"


def in_pass_marker(name: str) -> str:
    """Return the name of the empty file that marks a save in mid-epoch of a dataset without ids."""
    return f"{folder(name)}in-pass"


def files(name: str, progress: Progress, consumed: Consumed) -> dict[str, bytes]:
    keys = {
        f"{folder(name)}epoch-{epoch}-{number}.parquet": file
        for epoch, parquet in consumed.items()
        for number, file in enumerate(parquet)
    }
    return {_manifest(name): json.dumps(progress._asdict()).encode(), **keys}


def read_progress(checkpoint: Checkpoint, name: str) -> Progress | None:
    if (file := _manifest(name)) not in checkpoint.files:
        return None
    fields = json.loads(_read(checkpoint, [file])[file])
    return Progress(fields["id_column"], fields["epoch"])


def read_consumed(checkpoint: Checkpoint, name: str) -> Consumed:
    pattern = re.compile(re.escape(folder(name)) + r"epoch-(\d+)-\d+\.parquet")
    epochs = {file: int(match[1]) for file in checkpoint.files if (match := pattern.match(file))}
    consumed: dict[int, list[bytes]] = {}
    for file, content in _read(checkpoint, epochs).items():
        consumed.setdefault(epochs[file], []).append(content)
    return consumed


def _read(checkpoint: Checkpoint, names: Collection[str]) -> dict[str, bytes]:
    local = checkpoint.fetch(names)
    return {name: (local / name).read_bytes() for name in names}


def _manifest(name: str) -> str:
    return f"{folder(name)}progress.json"
