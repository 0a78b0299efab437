"""Finds the secrets that a recorded job lacks, and tells the user how to supply missing ones.

A recorded job holds a reference to a variable in place of each secret, so the values have to be
found again before the job can run.
"""

import os
from collections.abc import Mapping

from relight.errors import JobError
from relight.job.credentials import JOB_PREFIX
from relight.job.model import Job
from relight.storage.runlog import reader
from relight.storage.store import Store


def gather(job: Job, run_store: Store, known: Mapping[str, str]) -> dict[str, str]:
    """Collect the job's secrets, each under the variable that stands for it in the record."""
    lacking = job.lacking_secrets
    sources = {**os.environ, **known}
    if lacking.keys() - sources.keys():
        sources = reader.secrets_in_clear(run_store) | sources
    for name, value in job.env.items():  # `export HF_TOKEN` is enough for `env.HF_TOKEN`
        if name in os.environ and value == f"${{{value[2:-1]}}}":
            sources.setdefault(value[2:-1], os.environ[name])
    found = {name: sources[name] for name in lacking if name in sources}
    return {**known, **found, **job.written_secrets}


def check_supplied(job: Job) -> None:
    """Raise JobError if a reference still stands for one of the job's secrets."""
    lacking = {n: field for n, field in job.lacking_secrets.items() if n.startswith(JOB_PREFIX)}
    if lacking:
        fields = list(dict.fromkeys(lacking.values()))
        raise JobError(
            f"Secrets are never recorded, so the job lacks those in {', '.join(fields)}. "
            f"Export {', '.join(lacking)} where the run starts (for a submitted run, on the work "
            f"pool), or give `relight resume` --set {fields[0]}=... or --job FILE."
        )
