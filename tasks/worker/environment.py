"""How a slot takes on the controller's environment without losing its node's AWS identity."""

import os
from dataclasses import replace

from relight.schema import credentials
from relight.schema.errors import RelightError
from relight.schema.job import Job
from relight.storage.store import Store
from relight.tasks import shipping
from relight.tasks.worker.messages import Prepare

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
OF_THE_KEYS = (*KEYS, "AWS_SECURITY_TOKEN", "AWS_CREDENTIAL_EXPIRATION", "AWS_ACCOUNT_ID")
NO_METADATA = "AWS_EC2_METADATA_DISABLED"


def adopt(prepared: Prepare) -> Prepare:
    """Set the controller's variables in this process, and add the node's secrets to those hidden.

    The controller's AWS keys are a copy that cannot be renewed, so they serve only where the job
    names them or the node has no working credentials.
    """
    job, env = prepared.job, dict(prepared.env)
    keys = {name: env.pop(name) for name in KEYS if name in env}
    if NO_METADATA in os.environ and NO_METADATA not in job.secrets:
        env.pop(NO_METADATA, None)
    os.environ.update(env)
    named = keys.keys() & {*job.secrets, *credentials.referenced(job.storage_options)}
    inherited = keys.items() <= os.environ.items()
    if not inherited and (named or not _has_working_credentials(job)):
        if "AWS_ACCESS_KEY_ID" in keys:
            for name in OF_THE_KEYS:  # the node's token would spoil the controller's keys
                os.environ.pop(name, None)
        os.environ.update(keys)
    secrets = sorted({*prepared.secrets, *shipping.secrets(job)}, key=len, reverse=True)
    return replace(prepared, secrets=tuple(secrets))


def _has_working_credentials(job: Job) -> bool:
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    try:
        if Session().get_credentials() is None:
            return False
        if job.storage.startswith(("s3://", "s3a://")):
            # Many nodes have a role that was never meant for this bucket.
            Store(job.storage, job.storage_options).probe()
    except (BotoCoreError, ClientError, RelightError, OSError, ValueError):
        return False
    return True
