"""`relight submit`: stores a run with its code, and creates a flow run from a deployment.

The run is PENDING until that flow run claims it. Meanwhile `flows/pending.py` looks after it.
"""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.responses import DeploymentResponse
from prefect.settings import get_current_settings

from relight.errors import Error, JobError, Refused, RelightError
from relight.flows import runners
from relight.flows.server import check_server, configured_or_served, link_to
from relight.job.check import check_code, lacks_code
from relight.job.model import Job
from relight.run.model import Flow, Run, Status, Submission
from relight.run.records import Claimed, Ended, Submitted
from relight.runtime.controller.checkpointing import restore_point
from relight.runtime.files import provenance
from relight.runtime.files.code import read_code
from relight.runtime.files.provenance import Provenance
from relight.storage import code as stored_code
from relight.storage import paths, projects
from relight.storage.managing import forks
from relight.storage.managing.runs import close_pending
from relight.storage.runlog import lease, reader
from relight.storage.runlog.heartbeat import Heartbeat, note_waiting
from relight.storage.runlog.log import Log
from relight.storage.store import Store
from relight.tasks.claim import claim_record, is_done
from relight.tasks.host import has_code_for
from relight.tasks.prefect_ui.states import SUBMITTED
from relight.wording import listed

FLOWS: tuple[Flow, ...] = ("train", "retrain", "sweep")


class Receipt(NamedTuple):
    run_id: str
    link: str | None
    """The link to the flow run, or None if the run is finished and its job is unchanged."""
    attempts: int = 0
    """The number of attempts that the run had made before this submission."""


class _Target(NamedTuple):
    flow: Flow
    deployment: DeploymentResponse

    def __str__(self) -> str:
        return f"relight-{self.flow}/{self.deployment.name}"


def has_server() -> bool:
    with configured_or_served():
        return bool(get_current_settings().api.url)


def submit(
    job: Job,
    run_id: str | None = None,
    *,
    deployment: str | None = None,
    retrain: bool = False,
    from_step: int | None = None,
    say: Callable[[str], None] = print,
) -> Receipt:
    """Store the run as PENDING with its code, and create a flow run that will claim it."""
    job.check_can_rewind(from_step)
    if not has_server():
        raise Refused("There is no Prefect server to submit to. Set PREFECT_API_URL to the team's.")
    run_id = paths.new_run_id(job.name) if run_id is None else run_id
    paths.check_run_id(run_id)
    with configured_or_served(), get_client(sync_client=True) as client:
        check_server()
        target = _choose(client, job, deployment, retrain)
        job = _for_pool(job, target, say)
        for variable, field in job.without_secrets().lacking_secrets.items():
            say(f"The secret in {field} is not sent. The work pool reads it from {variable}.")
        (storage := Store(job.storage, job.storage_options)).probe()
        before = reader.load(storage.at(run_id))
        if before and from_step is None and is_done(before, job, target.flow):
            return Receipt(run_id, None)
        if target.flow == "retrain":
            projects.check_may_retrain(storage, job)
        lacking = runners.lacking(client, target.deployment)
        submission = Submission(
            deployment=str(target),
            key=f"{SUBMITTED}{uuid.uuid4().hex}",
            flow_id=str(target.deployment.flow_id),
        )
        run = _store(storage, job, run_id, _code(job, before, say), submission, from_step)
        parameters: dict[str, Any] = {"job": run.job | {"storage": job.storage}, "run_id": run_id}
        try:
            flow_run = client.create_flow_run_from_deployment(
                target.deployment.id,
                parameters=parameters | ({} if from_step is None else {"from_step": from_step}),
                name=run_id,
                idempotency_key=submission.key,
            )
        except httpx.HTTPError as error:
            problem = (
                f"{target} did not take the run: {error}. "
                "If an earlier relight registered it, register it again."
            )
            close_pending(storage, run, Status.ERRORED, Error("NotSubmitted", problem, "final"))
            raise RelightError(problem) from None
        note_waiting(storage.at(run_id), run.term, lacking or "its flow run to start")
        if lacking:
            say(f"The run waits for {lacking}.")
        return Receipt(run_id, link_to(f"runs/flow-run/{flow_run.id}"), len(run.attempts))


def _choose(client: SyncPrefectClient, job: Job, name: str | None, retrain: bool) -> _Target:
    """Choose the deployment with this name.

    Without a name, prefer the one named after the job, then the only one on a work pool, and then
    the only one at all.
    """
    targets = [
        _Target(flow, deployment)
        for flow in FLOWS
        for deployment in client.read_deployments(
            flow_filter=filters.FlowFilter(name=filters.FlowFilterName(any_=[f"relight-{flow}"]))
        )
    ]
    fitting = ["retrain"] if retrain else ["sweep", "train"] if job.sweep else ["train"]
    usable = [t for t in targets if t.flow != "sweep" or job.sweep]
    for flow in [*fitting, *(["retrain"] if name else [])]:
        candidates = [target for target in usable if target.flow == flow]
        choices = [[t for t in candidates if name in (str(t), t.deployment.name)]]
        if name is None:
            own = [target for target in candidates if target.deployment.name == job.name]
            choices = [own, [t for t in candidates if t.deployment.work_pool_name], candidates]
        if found := next((each[0] for each in choices if len(each) == 1), None):
            return found
    if not targets:
        raise Refused(
            "Prefect has no deployment of relight's. Register them with deploy/register.sh."
        )
    problem = f"No deployment {name!r} can run this job" if name else "No single deployment fits"
    known = listed(name or f"relight-{fitting[0]}/{job.name}", map(str, targets))
    raise Refused(f"{problem}. Choose a --deployment of: {known}.")


def _for_pool(job: Job, target: _Target, say: Callable[[str], None]) -> Job:
    """Give the deployment's cluster to a job that names none.

    The job would otherwise train on the machine of Prefect's worker.
    """
    deployed_job = target.deployment.parameters.get("job")
    deployed_job = deployed_job if isinstance(deployed_job, dict) else {}
    if "://" in str(deployed_job.get("storage")) and "://" not in job.storage:
        say(f"Warning: the run is kept in {job.storage}, which the work pool must see too.")
    if "cluster" in job.model_fields_set or not deployed_job.get("cluster"):
        return job
    return job.model_copy(update={"cluster": deployed_job["cluster"]})


def _code(job: Job, before: Run | None, say: Callable[[str], None]) -> Provenance:
    """Pack the current code, or keep the run's stored code if this machine lacks the folder."""
    if before and before.code and has_code_for(before, job) and lacks_code(job):
        return Provenance(before.code, {})
    check_code(job)
    source = provenance.of(job, read_code(job, is_sent=True))
    if source.problem:
        raise JobError(source.problem)
    if source.ignored:
        say(f"Left out, as git ignores them: {', '.join(source.ignored):.500}")
    if sources := [name for name in source.withheld if name.endswith(".py")]:
        raise JobError(
            f"{Path(job.working_dir or '', sources[0])} holds a secret, and so cannot be stored. "
            "Read it from the environment, and list its name in `secrets`."
        )
    if source.withheld:
        say(f"Left out, as they hold secrets: {', '.join(source.withheld):.500}")
    if before and before.code and before.code.hash != source.info.hash:
        say("The code has changed since this run last trained. It goes on with today's.")
    return source


def _store(
    storage: Store,
    job: Job,
    run_id: str,
    source: Provenance,
    submission: Submission,
    from_step: int | None,
) -> Run:
    """Record the submission, and copy a fork's checkpoint, which the work pool may not see."""
    origin: forks.Origin | None = None

    def record(run: Run | None) -> Claimed:
        nonlocal origin
        if from_step is not None:
            restore_point.check_step(storage, run, from_step)
        origin = forks.origin_for(storage, job, run)
        return claim_record(storage, run, job, lease.this_process(lease_s=job.lease_s), origin)

    with Heartbeat(log := lease.claim(storage, run_id, record)):
        try:
            stored_code.store(log.store.at(paths.CODE), source.contents)
            if origin:
                forks.copy(log, origin)
        except (RelightError, KeyboardInterrupt) as problem:
            _give_up(log, problem)
            raise
        return log.append(Submitted(submission=submission, code=source.info))


def _give_up(log: Log, problem: BaseException) -> None:
    error = Error("NotSubmitted", str(problem) or "the submission was interrupted", "final")
    log.append(Ended(status=Status.ERRORED, error=error))
