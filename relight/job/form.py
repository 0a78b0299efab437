"""Shortens the job's form in Prefect's UI to the fields that people change for a single run."""

import re
from typing import Any

SHOWN = ("entrypoint", "config", "workers", "resources", "storage", "start_from")


def shorten(job: dict[str, Any]) -> None:
    """Edit the job's JSON schema in place, so that the form shows only the fields in `SHOWN`.

    The form has an input for each entry of `properties`, and leaves other values alone. Every field
    is also listed in `patternProperties`, so that the server still validates it.
    """
    fields = job["properties"]
    job["patternProperties"] = {f"^{re.escape(name)}$": field for name, field in fields.items()}
    job["properties"] = {name: dict(fields[name]) for name in SHOWN}
    # With no schema of its own, `workers` is shown as a few lines of JSON, not as many inputs.
    job["properties"]["workers"]["anyOf"] = [{"type": t} for t in ("object", "integer", "string")]
