"""What a slot is given beside the job: its environment, and the secrets to hide."""

import os

from relight.schema import credentials
from relight.schema.job import Job

AWS_VARIABLES = tuple(
    f"AWS_{name}"
    for name in (
        *("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "REGION", "DEFAULT_REGION"),
        *("ENDPOINT_URL", "ENDPOINT_URL_S3", "EC2_METADATA_DISABLED"),
    )
)


def environment(job: Job) -> dict[str, str]:
    """The secrets, and what storage needs. These travel in memory only."""
    names = [*job.secrets, *AWS_VARIABLES, *credentials.referenced(job.storage_options)]
    return {name: os.environ[name] for name in names if name in os.environ}


def secrets(job: Job) -> tuple[str, ...]:
    """The values to hide if a trainer prints them, longest first as one may hold another."""
    names = [*job.secrets, "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
    values = {os.environ[name] for name in names if name in os.environ}
    values |= {value for _, value in credentials.variables(credentials.reveal(job.storage_options))}
    return tuple(sorted(values, key=len, reverse=True))
