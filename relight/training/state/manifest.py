"""The files of a `State` checkpoint: which rank writes what, and where a restore finds it.

The ranks compare fingerprints of their objects, and each distinct copy is written once, by the
lowest rank that has it. `state.json` lists rank 0's objects and their files. A rank whose objects
differ from rank 0's writes its own list, `objects.json`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple

from relight.errors import CheckpointMismatch, DeviceFailed, RelightError, clip
from relight.training.session import Checkpoint, current, rank_file
from relight.training.state import checksums, formats
from relight.training.state.fingerprints import fingerprint, hashing_once
from relight.training.state.parts.framework import FrameworkPart
from relight.training.state.parts.part import Entry, Part, SavedObject
from relight.training.state.position import Position
from relight.training.state.saved_ranks import MANIFEST as MANIFEST
from relight.training.state.saved_ranks import OWN_ENTRIES as OWN_ENTRIES
from relight.training.state.saved_ranks import SavedRanks, dp_ranks

GENERATORS = "generators.json"
FORMAT = 3
"""The version of `state.json` that is written. All versions are read by the same code.

Format 1 has no copies by rank, gradients or added parameter groups, and format 2 has no checksums
or places within an epoch.
"""
_DEVICE_ERROR = re.compile(r"\b(CUDA|HIP) (driver |unknown )?error")
"""Matches anywhere in a message, since `load_state_dict` quotes the error of each tensor's copy."""


class Fingerprints(NamedTuple):
    """The hashes by which ranks compare one object: its state, its buffers and its entry."""

    state: int
    buffers: int
    entry: int

    @classmethod
    def of(cls, snapshot: SavedObject) -> "Fingerprints":
        if current().context.world_size == 1:
            return cls(0, 0, 0)
        state = snapshot.state
        if snapshot.buffers:
            state = {key: value for key, value in state.items() if key not in snapshot.buffers}
        return cls(
            fingerprint(state),
            fingerprint(snapshot.buffers),
            fingerprint(snapshot.entry),
        )


def with_checksums(part: Part, snapshot: SavedObject) -> SavedObject:
    """Add the checksums that verify a later load to the snapshot's entry.

    Buffers are hashed from the snapshot, since in a rescue they may differ from the live ones.
    """
    found = checksums.of(part.checked_state() | snapshot.buffers)
    return replace(snapshot, entry=snapshot.entry | {"checksums": found}) if found else snapshot


def files_to_write(
    rank: int,
    snapshots: Mapping[Part, SavedObject],
    by_rank: Sequence[Mapping[str, Fingerprints]],
    step: int,
    ended: bool,
    position: Position,
) -> dict[str, Any]:
    """Return the contents of each file that this rank writes, except for its generators' file."""
    files: dict[str, Any] = {}
    entries = {}
    for part, snapshot in snapshots.items():
        # Pipeline stages may give `State` their objects under different names.
        copies = [theirs.get(part.name, (None, None, None)) for theirs in by_rank]
        states, buffers, _ = zip(*copies, strict=True)
        writer = states.index(states[rank])
        entry = entries[part.name] = dict(snapshot.entry)
        if len(set(states)) > 1:
            entry["by_rank"] = True
        if len(set(buffers)) > 1:
            entry["buffers_by_rank"] = True
        if snapshot.state is not None:
            entry["file"] = rank_file(writer, part.file) if writer else part.file
            if writer == rank:
                files[entry["file"]] = snapshot.state
            elif buffers[rank] != buffers[writer]:
                files[rank_file(rank, part.file)] = snapshot.buffers
        files |= snapshot.shards
    if rank == 0:
        files[MANIFEST] = {
            "format": FORMAT,
            "step": step,
            "ended": ended,
            "objects": entries,
            "position": asdict(position),
            "world_size": len(by_rank),
            "dp_ranks": dp_ranks(),
            "data_sizes": sorted(current().data_sizes),
        }
    elif by_rank[rank] != by_rank[0]:
        files[rank_file(rank, OWN_ENTRIES)] = entries
    for part in snapshots:
        if isinstance(part, FrameworkPart):
            files = part.lay_out(rank, snapshots, files)
    return files


class Manifest:
    """Loads the objects of one saved rank: by default, of the one from which this rank goes on."""

    def __init__(self, checkpoint: Checkpoint, rank: int | None = None) -> None:
        self.checkpoint, self.step = checkpoint, checkpoint.step
        if MANIFEST not in checkpoint.files:
            raise self.mismatch(f"it has no {MANIFEST}, so no State saved it")
        fields = self.read_json(MANIFEST)
        if fields.get("format") not in range(1, FORMAT + 1):
            raise self.mismatch(f"its {MANIFEST} is not in format 1 to {FORMAT}")
        own = rank_file(self.ranks.source if rank is None else rank, OWN_ENTRIES)
        self.entries: dict[str, Entry] = (
            self.read_json(own) if own in checkpoint.files else fields["objects"]
        )
        self.names = sorted(name for name in self.entries if name.isidentifier())
        """The names of the objects that were given to `State`, without the parts that it adds."""
        self.ended: bool = fields["ended"]
        self.position = Position.from_json(fields.get("position", {}))
        self.world_size: int | None = fields.get("world_size")
        self.data_sizes = frozenset[int](fields.get("data_sizes", ()))

    @cached_property
    def ranks(self) -> SavedRanks:
        return SavedRanks(self.checkpoint)

    @property
    def is_resized(self) -> bool:
        return self.ranks.is_changed

    def load(self, part: Part) -> None:
        """Restore and verify one part. Raise `CheckpointMismatch` if it does not fit."""
        entry = self.entries.get(part.name, {})
        try:
            part.restore(self.checkpoint, entry)
            if saved := entry.get("checksums"):
                with hashing_once():
                    live = checksums.of(part.checked_state())
                checksums.verify(part.name, saved, live, part.target)
        except (RelightError, OSError, MemoryError):
            raise
        except Exception as problem:
            if type(problem).__name__ == "OutOfMemoryError" or "out of memory" in str(problem):
                raise
            if _DEVICE_ERROR.search(str(problem)):
                raise DeviceFailed(f"while {part.name} was loaded: {problem}") from problem
            raise self.mismatch(f"{part.name}: {type(problem).__name__}: {problem}") from problem

    def equal_on_all_ranks(self) -> list[str] | None:
        """Name the objects whose state was equal on all ranks. With one rank that is unknown."""
        if (self.world_size or 1) == 1:
            return None
        return [name for name, entry in self.entries.items() if "by_rank" not in entry]

    def read_json(self, name: str) -> Any:
        return formats.load_from(self.checkpoint, name)

    def mismatch(self, detail: str) -> CheckpointMismatch:
        where = f"at step {self.step}" if self.step else f"in {self.checkpoint.url}"
        return CheckpointMismatch(
            f"The checkpoint {where} does not fit: {clip(detail.strip(' .'), 2_000)}"
            ". Put the code or settings back as they were, or start a new run."
        )
