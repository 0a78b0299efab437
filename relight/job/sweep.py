"""The `sweep` section of a job: which fields to vary, and how the trials are compared."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from relight.job.best import Best
from relight.job.fields import Positive

Kind = Literal["uniform", "loguniform", "int", "choice", "grid"]
RANGES, LISTS = ("uniform", "loguniform", "int"), ("choice", "grid")
DEFAULT_TRIALS = 20


def _one_kind(dimension: object) -> object:
    if not (isinstance(dimension, dict) and len(dimension) == 1):
        raise ValueError("should be such as {loguniform: [1e-5, 1e-1]} or {choice: [2, 4]}")
    [(kind, values)] = dimension.items()
    if kind not in RANGES + LISTS:
        raise ValueError(f"names {kind!r:.40}: write one of {', '.join(RANGES + LISTS)}")
    if not (isinstance(values, list) and values):
        raise ValueError(f"{kind} is empty: give it a list of values")
    if kind in RANGES:
        _check_range(kind, values)
    return dimension


def _check_range(kind: str, ends: list[Any]) -> None:
    types = (int,) if kind == "int" else (int, float)
    if len(ends) != 2 or not all(type(end) in types and abs(end) < math.inf for end in ends):
        raise ValueError(f"{kind} should be [LOW, HIGH], two {'whole ' * (kind == 'int')}numbers")
    low, high = ends
    if low > high:
        raise ValueError(f"the range {ends} is reversed: write {[high, low]}")
    if low == high:
        raise ValueError(f"the range {ends} is empty: widen it, or set that field in the job")
    if kind == "loguniform" and low <= 0:
        raise ValueError(f"loguniform should begin above 0, and {ends} does not")


Dimension = Annotated[dict[Kind, list[JsonValue]], BeforeValidator(_one_kind)]


class Sweep(Best):
    """A search for the best settings, in which each trial is a run of its own."""

    metric: str
    """The metric by which trials are ranked and pruned."""
    space: Annotated[dict[str, Dimension], Field(min_length=1)]
    """By job field, such as config.lr: {uniform | loguniform | int: [LOW, HIGH]}, or {choice |
    grid: [VALUES]}."""
    trials: Positive | None = None
    """How many trials to run. Default: 20, or the size of the grid."""
    parallel: Positive = 1
    """How many trials may run at once."""
    prune: Literal["asha", "none"] = "none"
    """Whether trials that fall behind are stopped early."""

    @model_validator(mode="after")
    def _fits_its_grid(self) -> Self:
        if self._is_grid and self.count > self._grid_size:
            raise ValueError(f"trials is {self.trials}, but the grid has {self._grid_size} points")
        return self

    @property
    def dimensions(self) -> dict[str, tuple[Kind, list[Any]]]:
        return {key: next(iter(dimension.items())) for key, dimension in self.space.items()}

    @property
    def count(self) -> int:
        """The number of trials to run: `trials`, or else its default."""
        least = 1 if self._is_grid else DEFAULT_TRIALS
        return self.trials or max(least, self._grid_size)

    def points_after(self, tried: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """Yield the values of the `grid` fields for each trial that is still to begin.

        Trials take the points in turn, and skip those that earlier trials had. If the space has
        changed, the points that are new run even though `count` trials have been made.
        """
        grid, made = self._grid, len(tried)
        had = Counter(
            json.dumps([params[key] for key in grid], sort_keys=True)
            for params in tried
            if params.keys() == self.space.keys()
        )
        due = min(self.count, self._grid_size) if grid else 0
        for turn, point in enumerate(itertools.cycle(itertools.product(*grid.values()))):
            if had[values := json.dumps(point, sort_keys=True)]:
                had[values] -= 1
            elif made < self.count or turn < due:
                made += 1
                yield dict(zip(grid, point, strict=True))
            else:
                return

    def allows(self, key: str, value: Any) -> bool:
        """Return whether the space has this value for this field. An earlier space may differ."""
        kind, values = self.dimensions.get(key, ("choice", []))
        if kind in LISTS:
            return value in values
        types = (int,) if kind == "int" else (int, float)
        return type(value) in types and values[0] <= value <= values[1]

    @property
    def _grid(self) -> dict[str, list[Any]]:
        return {key: values for key, (kind, values) in self.dimensions.items() if kind == "grid"}

    @property
    def _grid_size(self) -> int:
        return math.prod(map(len, self._grid.values()))

    @property
    def _is_grid(self) -> bool:
        return len(self._grid) == len(self.space)
