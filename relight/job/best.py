"""What "best" means to a job: the metric that it judges by, and whether lower or higher wins.

`checkpoint.best`, `promote` and `sweep` each name a metric and a mode. A missing mode is decided
once, when the job is read, and is recorded with the run. If the job leaves out `checkpoint.best` or
`promote` altogether, `Rules` takes that rule from another section.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, Field, ValidationError

from relight.job.fields import Amount, Section

Mode = Literal["min", "max"]
SECTIONS = ("checkpoint.best", "promote", "sweep")

_GAINS = re.compile(
    r"(?i)(?<![a-z])(acc|accuracy|ap|auc|aupr|auprc|auroc|bleu|dice|exact.?match|f1|m?iou|map|mcc"
    r"|mrr|ndcg|precision|psnr|r2|recall|rewards?|rouge|score|ssim|top)(?![a-z])"
)
_COSTS = re.compile(r"(?i)loss|error|(?<![a-z])(brier|err|fid|mae|r?mse|neg|ppl|wer)(?![a-z])")


def mode_by_name(metric: str) -> Mode:
    """Return `max` if the name clearly means that higher is better, as `val_acc` does, or `min`."""
    words = f"{metric} {re.sub(r'(?<=[a-z])(?=[A-Z])', ' ', metric)}"  # also splits valAccuracy
    return "max" if _GAINS.search(words) and not _COSTS.search(words) else "min"


class Best(Section):
    """Which checkpoint is the best."""

    metric: str
    """A metric given to `save`, or returned by `evaluate`. Join nested names with /."""
    mode: Mode = Field(default_factory=lambda fields: mode_by_name(fields.get("metric", "")))
    """Whether lower or higher is better. Default: as in another section, or by the name."""

    def loss(self, score: float) -> float:
        """Return the score, negated if necessary so that lower is always better."""
        return score if self.mode == "min" else -score


class Promote(Best):
    """When a retrained model replaces the promoted one."""

    min_delta: Amount = 0
    """The new model must be better by more than this."""


class Rules(NamedTuple):
    """How a job ranks its checkpoints, its models and its trials."""

    checkpoint: Promote | None
    promote: Promote | None
    sweep: Promote | None

    @classmethod
    def of(cls, recorded_job: Mapping[str, Any]) -> Self:
        """Read the rules of a recorded job. The job is not validated, so that any run opens."""
        checkpoint, promote, sweep = (_rule(section_of(recorded_job, name)) for name in SECTIONS)
        return cls(checkpoint or promote, promote or checkpoint or sweep, sweep)


def with_shared_modes(fields: Any) -> Any:
    """Fill in each missing mode from another section that judges the same metric.

    Raise ValueError if two sections set different modes for the same metric.
    """
    sections = {name: section_of(fields, name) for name in SECTIONS}
    for name, section in sections.items():
        for other_name, other in sections.items():
            metric, mode = other.get("metric"), other.get("mode")
            if not (metric and section.get("metric") == metric and mode in get_args(Mode)):
                continue
            if "mode" not in section:
                fields = _with_section(fields, name, section | {"mode": mode})
            elif section["mode"] != mode and section["mode"] in get_args(Mode):
                raise ValueError(
                    f"{name}.mode is {section['mode']} and {other_name}.mode is {mode}, but both "
                    f"judge {metric!r:.80}. Set both to max if higher is better, or both to min"
                )
    return fields


def without_outdated_modes(recorded_job: Mapping[str, Any], overrides: Sequence[str]) -> Any:
    """Drop the mode of each section whose metric is overridden, if the old name implied that mode.

    The mode is then decided again, for the new metric.
    """
    keys = {override.partition("=")[0].strip() for override in overrides}
    for name in SECTIONS:
        section = section_of(recorded_job, name)
        mode = section.pop("mode", None)
        if f"{name}.metric" in keys and mode == mode_by_name(str(section.get("metric"))):
            recorded_job = _with_section(recorded_job, name, section)
    return recorded_job


def _rule(section: dict[str, Any]) -> Promote | None:
    with suppress(ValidationError):
        return Promote(**{key: section[key] for key in Promote.model_fields if key in section})
    return None


def section_of(fields: object, name: str) -> dict[str, Any]:
    """Return a copy of the section with this dotted name, or an empty dict if it is absent."""
    for key in name.split("."):
        fields = _given(fields).get(key)
    return _given(fields)


def _with_section(fields: object, name: str, section: dict[str, Any]) -> dict[str, Any]:
    key, _, rest = name.partition(".")
    given = _given(fields)
    return given | {key: _with_section(given.get(key), rest, section) if rest else section}


def _given(section: object) -> dict[str, Any]:
    """Copy the fields that were set in a section, which is a mapping or a model."""
    if isinstance(section, BaseModel):
        return {name: getattr(section, name) for name in section.model_fields_set}
    return dict(section) if isinstance(section, Mapping) else {}
