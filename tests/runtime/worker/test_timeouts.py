"""Real workers: when a collective times out, the rank that never came is blamed."""

import os

import pytest

import relight
from tests import plain_cluster

PROGRAM = """
import os, sys, time
from datetime import timedelta
import torch, torch.distributed as dist
import relight

def train():
    context, group = relight.context(), dist.new_group(timeout=timedelta(seconds=4))
    dist.all_reduce(torch.ones(1), group=group)
    if context.rank == 1:
        time.sleep(600)
    try:
        dist.all_reduce(torch.ones(1), group=group)
    except RuntimeError:
        if context.attempt == 1:
            raise
        # What NCCL's watchdog does in place of raising.
        print("[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2)")
        print(*(f"frame #{number}" for number in range(30)), sep="\\n", flush=True)
        os.abort()
"""


@pytest.mark.slow
def test_the_rank_that_did_not_arrive_is_blamed_and_not_those_that_gave_up(
    tmp_path, monkeypatch, pytestconfig, warm_workers
):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    (tmp_path / "train.py").write_text(PROGRAM)
    job = relight.Job(entrypoint="train.py:train", workers=2).anchored(tmp_path)

    attempts = plain_cluster.run(job, "late", max_attempts=2, nodes=["one", "two"]).attempts

    assert [(a.error.type, a.error.rank, a.error.node) for a in attempts] == [
        ("Stalled", 1, "two")
    ] * 2
    assert [attempt.consequences[0].type for attempt in attempts] == ["RuntimeError", "NcclAborted"]
