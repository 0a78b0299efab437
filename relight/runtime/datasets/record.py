"""What a checkpoint holds about a dataset: its epoch and consumed ids, or a count of rows."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from relight.training.session import Checkpoint, Context

Consumed = Mapping[int, Sequence[bytes]]
"""Parquet files of the consumed keys, by epoch. There are two epochs if a rank was ahead."""


class Progress(NamedTuple):
    id_column: str
    epoch: int
    """The first epoch that a rank had not finished."""


class Place(NamedTuple):
    """How far a rank has come in its pass over a dataset with no `id_column`."""

    rows: int
    digest: str | None
    """The digest of the last batch. It is None if another rank has saved for this one."""
    set_up_passes: int
    """How many passes the program makes over the dataset before its first step."""


def folder(name: str) -> str:
    return f"_datasets/name={quote(name, safe='')}/"


def in_pass_marker(name: str) -> str:
    """Return the name of the empty file that marks a save in a pass whose order is not fixed."""
    return f"{folder(name)}in-pass"


def place_files(name: str, place: Place, context: Context, sharded: bool) -> dict[str, bytes]:
    fields = {"place": place._asdict(), "ranks": context.world_size, "is_for_all": not sharded}
    return {_place_file(name, context.rank): json.dumps(fields).encode()}


def read_place(checkpoint: Checkpoint, name: str, rank: int) -> tuple[Place, int] | None:
    """Return the rank's place, and the number of ranks among which the rows were split."""
    for saver in (rank, 0):
        if (file := _place_file(name, saver)) in checkpoint.files:
            fields = json.loads(_read(checkpoint, [file])[file])
            place, ranks = Place(**fields["place"]), fields["ranks"]
            if saver == rank:
                return place, ranks
            if fields["is_for_all"] or rank >= ranks:
                return place._replace(digest=None), ranks
    return None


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


def _place_file(name: str, rank: int) -> str:
    return f"{folder(name)}place-{rank}.json"


def _manifest(name: str) -> str:
    return f"{folder(name)}progress.json"
