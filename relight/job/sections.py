"""The sections of a job, such as `workers`, `failure` and `checkpoint`.

`model.Job` is built from these. Each field's docstring is its description in the job's JSON schema.
"""

import math
import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from relight.job import devices
from relight.job.best import Best
from relight.job.fields import (
    Amount,
    Count,
    Function,
    Positive,
    Seconds,
    Section,
    Text,
    added_later,
    names_function,
    no_nul,
)

MAX_WORKERS = 10_000


def _by_node(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the `workers` section with `per_node` as a number, and `nodes` as `min` and `max`."""
    per_node = fields.get("per_node", 1)
    if per_node in ("gpu", "cpu", "auto"):
        per_node = devices.workers_for(per_node)
    if not (str(per_node).isdecimal() and (per_node := int(per_node))):
        raise ValueError("per_node should be a number from 1 up, gpu, cpu or auto")
    fields = {"min": per_node, **fields, "per_node": per_node}
    if "nodes" in fields:
        if not (nodes := re.fullmatch(r"([1-9]\d*)(?::(\d+))?", str(fields.pop("nodes")))):
            raise ValueError("nodes should be a number from 1 up, or MIN:MAX")
        fields |= {"min": int(nodes[1]) * per_node, "max": int(nodes[2] or nodes[1]) * per_node}
    return fields


class Workers(Section):
    """How many workers to run. The group shrinks and grows between the two bounds."""

    min: Positive = 1
    """Start once this many workers fit."""
    max: Positive = 1
    """Grow to at most this many. Default: `min`."""
    multiple_of: Positive = 1
    """Use only sizes that are a multiple of this."""
    per_node: Positive | None = added_later(None)
    """Put exactly this many workers on each node that is used. Default: as many as fit."""
    spares: Annotated[Count, Field(le=MAX_WORKERS)] = added_later(0)
    """Keep this many extra workers warm, to take over from a node that is lost or gets a notice."""
    settle_s: Amount = 15
    """Grow once the spare capacity has been unchanged for this long."""

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: object) -> object:
        if isinstance(value, str) and ":" in value:
            low, _, high = value.partition(":")
            return {"min": low, "max": high}
        if isinstance(value, int | float | str):
            return {"min": value, "max": value}
        if isinstance(value, dict) and (value.get("per_node") is not None or "nodes" in value):
            value = _by_node(value)
        if isinstance(value, dict) and "min" in value:
            return {"max": value["min"], **value}
        return value

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        if self.max > MAX_WORKERS:
            raise ValueError(f"at most {MAX_WORKERS} workers are supported")
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) should not be above max ({self.max})")
        if not self.sizes:
            raise ValueError(f"no multiple of {self.sizes.step} lies in {self.min}..{self.max}")
        return self

    @property
    def sizes(self) -> range:
        """Every size that the group may have, smallest first."""
        step = math.lcm(self.multiple_of, self.per_node or 1)
        return range(self.min + -self.min % step, self.max + 1, step)


# Prefect's server checks parameters against the JSON schema, so that must know the short form.
WorkersOrNumber = Annotated[
    Workers, BeforeValidator(lambda value: value, json_schema_input_type=Workers | int | str)
]


class Failure(Section):
    """When to retry, and when to give up."""

    max_failures: Count | None = None
    """How many failures to survive in total. 0 means no retry; empty means no limit."""
    max_failures_without_progress: Count | None = 2
    """How many failures in a row to survive without a checkpoint at a higher step than before."""
    max_preemptions: Count | None = None
    """How many announced losses of a node to survive. They never count as failures."""
    fatal: list[str] = []
    """Names of exceptions that are never retried. Subclasses match too."""
    stall_timeout_s: Seconds | None = 1800
    """Fail the attempt when no rank makes a relight call for this long. Empty turns it off."""
    start_timeout_s: Seconds = 900
    """How long to wait for the smallest group, and for it to start."""
    storage_timeout_s: Seconds = 120
    """How long one storage call is retried before its error counts as lasting."""
    replay_divergence: bool = added_later(False)
    """After a NaN, repeat the steps. If the NaN does not come back, a machine was at fault."""


class Checkpoints(Section):
    """When to save, and what to keep."""

    every_steps: Positive | None = None
    """Save at each multiple of this step."""
    every_s: Seconds | None = None
    """Save this often. With neither interval set, relight picks one."""
    keep: Positive = 3
    """How many of the newest checkpoints to keep."""
    keep_every: Positive | None = added_later(None)
    """Also save at each multiple of this step, and keep those checkpoints permanently."""
    best: Best | None = None
    """Keep the best checkpoint beside the newest. Default: the best by `promote`."""
    rescue: bool = added_later(True)
    """After a failure, go on from a surviving rank's `State`, or from a snapshot in memory."""
    peer_copies: Count = added_later(1)
    """Copy each worker's snapshots to this many other nodes, so that they outlive its own node."""
    compare_replicas: bool = added_later(True)
    """Save only if DDP's ranks agree on their weights and their optimizer's state."""


class Evaluate(Section):
    """How checkpoints are scored while training goes on."""

    entrypoint: Function
    """The function (FILE.py:FUNC) that takes a checkpoint and the config, and returns metrics."""
    resources: dict[str, Amount] = {"CPU": 1}
    """Ray resources for the one worker that runs it."""

    @model_validator(mode="after")
    def _can_be_placed(self) -> Self:
        check_demand({name: amount for name, amount in self.resources.items() if amount})
        return self


def check_demand(demand: dict[str, float]) -> None:
    """Refuse a worker's resources if Ray would never grant them."""
    if not demand:
        raise ValueError("resources asks for nothing: give each worker some CPU")
    if typo := next((n for n in demand if n in ("cpu", "gpu", "cpus", "gpus")), None):
        raise ValueError(f"resources names {typo}: Ray calls it {typo[:3].upper()}")
    if split := next((n for n, amount in demand.items() if amount > 1 and amount % 1), 0):
        raise ValueError(f"resources.{split} should be a whole number, or below 1")


class DatasetSpec(Section):
    """A Ray Dataset, and how the ranks read it."""

    load: Function
    """The function (FILE.py:FUNC) that returns it."""
    id_column: Annotated[Text, Field(min_length=1)] | None = None
    """A column of unique whole numbers or texts. With it, a resume goes on in mid-epoch."""
    split: bool = True
    """Whether each rank gets a part. If not, every rank may read all of it, or none."""

    @model_validator(mode="after")
    def _only_a_split_resumes(self) -> Self:
        if self.id_column and not self.split:
            raise ValueError("id_column is for a dataset that is split: drop it or `split: false`")
        return self


def parse_dataset(value: object) -> object:
    """Validate a dataset as a function or as a mapping, according to the value's type.

    Left to itself, pydantic would try both forms and report the errors of both.
    """
    if isinstance(value, dict | DatasetSpec):
        return DatasetSpec.model_validate(value)
    if not isinstance(value, str):
        raise ValueError("should be FILE.py:FUNC, or a mapping such as {load: FILE.py:FUNC}")
    return names_function(no_nul(value))
