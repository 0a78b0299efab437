"""The actor that runs a dataset's pipeline for a `Splitter`."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import ray
from ray.data import Dataset
from ray.data.block import BlockAccessor

from relight.runtime.datasets.epoch import BadIds, Block
from relight.runtime.datasets.ray_data_internals import Pipeline
from relight.runtime.datasets.splitter import Splitter


def start(name: str, dataset: Dataset, id_column: str, ranks: int) -> Any:
    """Start a splitter actor on this node, and return its handle."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    # Each rank may wait for a share while it saves, and a shutdown must get through even then.
    actor = ray.remote(SplitterActor).options(
        num_cpus=0, max_concurrency=2 * ranks + 1, label_selector=here
    )
    return actor.remote(name, dataset, id_column, ranks)


class SplitterActor(Splitter):
    def __init__(self, name: str, dataset: Dataset, id_column: str, ranks: int) -> None:
        super().__init__(name, id_column, ranks, self._blocks)
        self._pipeline = Pipeline(dataset)

    def shutdown_executor(self) -> None:
        """Shut the pipeline down. The name matches Ray's coordinator's, for the feeder to call."""
        self._pipeline.shut_down()

    def _blocks(self) -> Iterator[Block]:
        for handle in self._pipeline.blocks():
            ids, columns = ray.get(_ids.remote(handle, self._id_column))
            if ids is None:
                raise BadIds(f"is not among its columns, which are: {', '.join(columns):.500}")
            yield Block(handle, ids)


@ray.remote(num_cpus=0)
def _ids(block: Any, column: str) -> tuple[pa.ChunkedArray | None, list[str]]:
    """Return a block's ids and column names. The task runs at the block, so only those travel."""
    accessor: Any = BlockAccessor.for_block(block)
    if column not in (columns := accessor.column_names()):
        return None, columns
    return BlockAccessor.for_block(accessor.select([column])).to_arrow()[column], columns
