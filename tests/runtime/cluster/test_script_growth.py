"""Growing needs another attempt, so a script grows only if its job asks for restarts."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from relight.job.model import Job
from relight.runtime.cluster.ray_cluster import RayCluster
from relight.runtime.controller import events as e
from tests.flows.policies.histories import run_of


@pytest.mark.parametrize(("restart_args", "answer"), [([], None), (["--resume"], e.Grown(2))])
def test_a_script_is_stopped_to_grow_only_if_it_may_start_again(restart_args, answer):
    job = Job(entrypoint="train.py", workers="1:2", restart_args=restart_args)
    log = SimpleNamespace(run=run_of({}).model_copy(update={"job": job.model_dump()}))
    cluster = RayCluster(job, Mock(), log, Mock(), Mock(), Mock(), Mock())
    cluster.group, cluster._scaler = Mock(), Mock(grow=lambda: e.Grown(2))

    assert cluster.carry_out(e.Grow(frozenset())) == answer
