"""How the rows of a job's datasets reach the ranks, and how a checkpoint remembers them.

A dataset with an `id_column` goes through a `Splitter`, which decides the order in which each rank
gets its rows. A rank's place is then just a count, and a save turns the ranks' counts into ids.
Only `splitter_actor`, `ray_data_internals` and `trainer_datasets` use Ray.
"""

import functools
from dataclasses import dataclass

from relight.errors import RelightError
from relight.training.session import not_exact, warn

warn_once = functools.cache(warn)
not_exact_once = functools.cache(not_exact)


class DatasetError(RelightError):
    """A dataset cannot be read in the way that the job asks for. Never retried."""


@dataclass(frozen=True, slots=True)
class DatasetShard:
    """How a rank gets at one dataset. Ray's handles are pickled: the controller has no Ray."""

    id_column: str | None
    is_split: bool
    source: bytes
    """The splitter if there is an `id_column`, the feeder if it is not split, else an iterator."""


Splits = dict[str, list[DatasetShard]]
"""Each dataset's shards, by rank."""
