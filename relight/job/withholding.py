"""Takes the secrets out of a job's fields before they are recorded, and puts them back to run it.

In a recorded job a `${VARIABLE}` stands for each secret. The variable is one that the job lists in
`secrets`, or else it is named after the job and the field, so that two jobs never share one.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from relight.gate import MIN_UNUSUAL_CHARS
from relight.job import credentials
from relight.job.credentials import JOB_PREFIX, REFERENCE

FIELDS = ("env", "config", "args", "restart_args", "pip", "notices_url")
"""The fields that may hold secrets. A sweep's values for these fields may hold secrets too."""

_HOLDS_ONLY_SECRETS = re.compile(r"(credential|secret|password|api_?key|api_?token)s$", re.I)
_ASSIGNMENT = re.compile(r"(-[\w.-]+|\+*[\w.-]+(?==\S*$))=(.*)", re.DOTALL)
"""Matches a NAME=VALUE argument. One with spaces and no leading dash is a shell command instead."""

Place = tuple[str, ...]


class Withholder:
    """Replaces one job's secrets with references. `found` maps each new variable to its secret."""

    def __init__(self, job: Mapping[str, Any]) -> None:
        self.found: dict[str, str] = {}
        self._job_name, self._taken = str(job.get("name", "")), set(REFERENCE.findall(str(job)))
        self._listed = {name: os.environ.get(name, "") for name in _listed(job)}

    def job(self, job: Mapping[str, Any]) -> dict[str, Any]:
        fields = _changed(job, self.value)
        if isinstance(options := job.get("storage_options"), dict):
            fields["storage_options"] = credentials.withheld(options)
        return fields

    def params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Replace the secrets in a trial's parameters with the references in the sweep's space."""
        return {key: self._item(tuple(key.split(".")), None, each) for key, each in params.items()}

    def value(self, place: Place, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.value((*place, str(key)), inner) for key, inner in value.items()}
        if isinstance(value, list):
            before = [None, *value]
            return [self._item(place, *pair) for pair in zip(before, value, strict=False)]
        if place[0] == "env" and isinstance(value, str):
            is_secret = credentials.is_secret_variable(place[-1], value)
        else:
            is_inside = any(map(_HOLDS_ONLY_SECRETS.search, place[1:-1]))
            is_secret = credentials.is_credential("secret" if is_inside else place[-1], value)
        if is_secret:
            return self._reference(place, str(value))
        return self._text(place, value) if isinstance(value, str) else value

    def _item(self, place: Place, before: object, item: Any) -> Any:
        """Withhold a list item's secret, which is named by the preceding flag or by `NAME=`."""
        if isinstance(item, str):
            is_flag = isinstance(before, str) and re.fullmatch(r"-[\w.-]+", before)
            if is_flag and item[:1] != "-" and credentials.is_credential(str(before), item):
                return self._reference((*place, str(before)), item)
            named = _ASSIGNMENT.fullmatch(item)
            if named and credentials.is_credential(named[1], named[2]):
                return f"{named[1]}={self._reference((*place, named[1]), named[2])}"
        return self.value(place, item)

    def _text(self, place: Place, text: str) -> str:
        for name, secret in self._listed.items():
            if len(secret) >= MIN_UNUSUAL_CHARS:
                text = text.replace(secret, f"${{{name}}}")
        return credentials.within_text(
            text, lambda name, secret: self._reference((*place, name), secret)
        )

    def _reference(self, place: Place, secret: str) -> str:
        if REFERENCE.search(secret):  # part of it was withheld already
            return secret
        if listed := [name for name, value in self._listed.items() if value == secret]:
            return f"${{{listed[0]}}}"
        name = first = credentials.variable(JOB_PREFIX, self._job_name, *place)
        number = 1
        while name in self._taken or self.found.setdefault(name, secret) != secret:
            name = f"{first}_{(number := number + 1)}"
        return f"${{{name}}}"


def withheld(job: Mapping[str, Any]) -> dict[str, Any]:
    """Return the job's fields as they are recorded, with a reference in place of each secret."""
    return Withholder(job).job(job)


def variables(job: Mapping[str, Any]) -> dict[str, str]:
    """Return the secrets that the job has in plain text, by the variable that stands for each."""
    (withholder := Withholder(job)).job(job)
    return withholder.found


def supplied(job: Mapping[str, Any], values: Mapping[str, str]) -> dict[str, Any]:
    """Return the job's fields with each secret put back whose variable is in `values`."""
    # Any other `${NAME}` is left alone, since it may be meant for the program or for pip.
    secrets = {name: values[name] for name in lacking(job) if name in values}

    def supply(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: supply(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [supply(inner) for inner in value]
        if isinstance(value, str):
            return REFERENCE.sub(lambda found: secrets.get(found[1], found[0]), value)
        return value

    return _changed(job, lambda _, value: supply(value))


def lacking(job: Mapping[str, Any]) -> dict[str, str]:
    """Return the variables that stand for secrets in the job, each with the field that reads it."""
    found: dict[str, str] = {}

    def note(place: Place, value: Any) -> None:
        if isinstance(value, dict):
            for key, inner in value.items():
                note((*place, str(key)), inner)
        for name in REFERENCE.findall(str(value)):
            if name.startswith(JOB_PREFIX) or name in _listed(job):
                found.setdefault(name, ".".join(place))

    _changed(job, note)
    return found


def _changed(job: Mapping[str, Any], change: Callable[[Place, Any], Any]) -> dict[str, Any]:
    """Apply a change to each value that may hold secrets. A recorded job may have any shape."""
    fields = dict(job) | {name: change((name,), job[name]) for name in FIELDS if name in job}
    match job.get("sweep"):
        case {"space": dict(space)}:
            space = dict(space)
            for key, dimension in space.items():
                if (place := tuple(key.split(".")))[0] in FIELDS and isinstance(dimension, dict):
                    space[key] = {kind: change(place, values) for kind, values in dimension.items()}
            fields["sweep"] = {**job["sweep"], "space": space}
    return fields


def _listed(job: Mapping[str, Any]) -> list[str]:
    names = job.get("secrets")
    return [n for n in names if re.fullmatch(r"\w+", str(n))] if isinstance(names, list) else []
