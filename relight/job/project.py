"""Tells apart two projects whose jobs have the same name, as two train.py files do by default."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from relight.job.reference import Reference


def project_of(job: Mapping[str, Any]) -> str | None:
    """Return the entry point's file, or the working folder if the entry point is not a file.

    `job` holds the fields of an anchored job as they were recorded, so they may not be valid.
    """
    with suppress(ValueError):
        if file := Reference.parse(str(job.get("entrypoint"))).file:
            return str(file)
    folder = job.get("working_dir")
    return folder if isinstance(folder, str) else None
