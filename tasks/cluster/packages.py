"""A job's own packages, which Ray installs once on each node as a runtime environment."""

import math
import re
from typing import Any

from relight.schema.errors import Error
from relight.schema.job.model import Job
from relight.schema.job.requirements import requirements

MAX_LINES = 15


def runtime_env(job: Job) -> dict[str, Any]:
    config = {"setup_timeout_seconds": math.ceil(job.failure.start_timeout_s)}
    return {"pip": packages, "config": config} if (packages := requirements(job)) else {}


def install_failure(death: BaseException) -> Error | None:
    """pip's own last words, if that is why an actor never started."""
    if "RuntimeEnvSetupError" not in (text := str(death)):
        return None
    output = re.split(r"Last \d+ lines of stdout:", text)[-1]
    lines = [line.strip() for line in output.splitlines() if line.strip()][-MAX_LINES:]
    first = next((line for line in lines if line.lower().startswith("error")), lines[-1])
    message = f"with the job's `pip` packages: {first}\n" + "\n".join(lines)
    return Error("InstallFailed", message, "start")
