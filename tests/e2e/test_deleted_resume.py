"""A resume whose run is deleted between the command's first look and the flow's claim."""

import pytest

import relight
from relight.cli.commands.training import resume
from relight.cli.options import Storage
from relight.errors import Refused
from relight.flows.starting import launch
from relight.run.records import Claimed
from relight.storage.runlog import lease
from relight.storage.store import Store
from tests.storage.owners import finish

pytestmark = pytest.mark.no_ray


def test_it_is_refused_and_starts_no_new_run(project, monkeypatch):
    job = project.job("def train(config): note(trained=True)")
    claimed = Claimed(owner=lease.this_process(), job=job.model_dump(mode="json"))
    finish(lease.claim(Store(project.storage), "run", lambda _: claimed), "ABORTED")
    start = launch.launch

    def delete_and_start(*arguments, **options):
        relight.delete(project.storage, "run")
        return start(*arguments, **options)

    monkeypatch.setattr(launch, "launch", delete_and_start)
    with pytest.raises(Refused, match="deleted while its resume was starting"):
        resume("run", storage=Storage(project.storage))
    assert (relight.list_runs(project.storage), project.notes("trained")) == ([], [])
