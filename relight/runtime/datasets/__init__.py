"""How the rows of a job's datasets reach the ranks, and how a checkpoint remembers them.

The `feeder` runs the job's dataset functions. A dataset with an `id_column` goes through a
`splitter`, in a `splitter_actor`, which decides the order in which each rank gets the rows of an
`epoch`. A rank's `reader` then only has to count its rows. A save turns the ranks' counts into the
`keys` of the consumed ids, and stores them as the dataset's `record`. For a dataset with no
`id_column`, the record holds only the count of rows that `passes` keeps.

`trainer_datasets` is the trainer's entry point, and `ray_data_internals` has the iterators that it
returns. Only those two, `feeder` and `splitter_actor` use Ray.
"""

import functools
from dataclasses import dataclass

from relight.errors import RelightError
from relight.training.session import not_exact, warn

warn_once = functools.cache(warn)
not_exact_once = functools.cache(not_exact)


def warn_of_lost_batch(name: str) -> None:
    not_exact_once(
        f"a batch of dataset {name!r} was taken before the loop that trains, and counts as "
        "consumed, so its rows may never be trained on. Take each batch within its step, as "
        "`zip(state.steps(n), batches)` does, and look at samples in a dataset of their own."
    )


class DatasetError(RelightError):
    """A dataset cannot be read in the way that the job asks for. The run does not retry this."""


@dataclass(frozen=True, slots=True)
class DatasetShard:
    """What a rank needs in order to read one dataset."""

    id_column: str | None
    is_split: bool
    source: bytes
    """A Ray handle, pickled because the controller does not import Ray.

    It is the feeder if the dataset is not split, the splitter if it has an `id_column`, and
    otherwise the rank's iterator.
    """
    is_order_fixed: bool = False
    """Whether the pipeline of a dataset with no `id_column` is set to repeat its order."""


Splits = dict[str, list[DatasetShard]]
"""Each dataset's shards, by rank."""
