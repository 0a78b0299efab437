"""Keeps the job's form in Prefect's UI short, with the fields that people change for one run."""

import re
from typing import Any

SHOWN = ("entrypoint", "config", "workers", "resources", "storage", "start_from")


def shorten(job: dict[str, Any]) -> None:
    """The form has an input for each of a schema's `properties`, and leaves other values alone.

    The server still checks every field, as a pattern.
    """
    fields = job["properties"]
    job["patternProperties"] = {f"^{re.escape(name)}$": field for name, field in fields.items()}
    job["properties"] = {name: dict(fields[name]) for name in SHOWN}
    # As JSON, its section takes a few lines in place of an input for each field.
    job["properties"]["workers"]["anyOf"] = [{"type": t} for t in ("object", "integer", "string")]
