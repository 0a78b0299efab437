"""The part that holds a framework's own loop, and adds the framework's files to each checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from relight.training.session import Checkpoint
from relight.training.state import links
from relight.training.state.parts.part import Entry, Part, SavedObject

NAME = "loop.framework"


class Framework(Protocol):
    """What an integration tells the `Engine` about its framework."""

    def loop_state(self) -> Any:
        """Return where the loop stands, as plain data. This is copied at every step boundary.

        The engine only stores it. A resumed integration reads it with `saved_loop`.
        """

    def prepare_save(self) -> Any:
        """Return what `files` needs of the live program, before a save or a snapshot.

        Every rank calls this on its main thread, so it may run hooks and collectives.
        """

    def files(self, rank: int, states: Mapping[str, Any], prepared: Any) -> Mapping[str, Any]:
        """Return one rank's share of the files that the framework expects in a checkpoint.

        `states` has that rank's state dict of each object, and its `loop_state` under "loop". A
        file's contents are a state, which its suffix gives a format, or a `Writer`.

        In a rescue `prepared` is None, and a survivor calls this for each rank from another thread,
        while the live loop is in a later step. It may then raise `NotRescued`.
        """


@dataclass(frozen=True)
class _Prepared(SavedObject):
    prepared: Any = None


class FrameworkPart(Part):
    def __init__(self, framework: Framework) -> None:
        super().__init__(NAME, framework)
        self.is_iterable = True  # like a loader's state, this changes without any training

    def snapshot(self) -> SavedObject:
        return _Prepared(self.target.loop_state(), prepared=self.target.prepare_save())

    def restore(self, checkpoint: Checkpoint, entry: Entry) -> None:
        pass

    def fingerprint(self) -> None:
        return None

    def survives_resize(self, entry: Entry) -> bool:
        return True

    def at_boundary(self) -> Any:
        return self.target.loop_state()

    def rescued(self, at_boundary: Any) -> SavedObject:
        return _Prepared(at_boundary)

    def lay_out(
        self, rank: int, snapshots: Mapping[Part, SavedObject], files: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return a rank's `files` together with the framework's, with each tensor in only one."""
        own = snapshots[self]
        assert isinstance(own, _Prepared)
        states = {part.name: each.state for part, each in snapshots.items()} | {"loop": own.state}
        added = self.target.files(rank, states, own.prepared)
        added = {name: contents for name, contents in added.items() if name not in files}
        return added | links.linked(files, added)
