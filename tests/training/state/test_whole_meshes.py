"""Real workers and trainers: a mesh whose ranks hold different tensors goes on from memory."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

import relight
from tests import plain_cluster
from tests.training.meshes import MESHES, train
from tests.training.ranks import on_ranks


def trained(name, after_step=lambda step: None):
    return train(**MESHES[name] | {"dropout": 0.2, "seed": 0}, after_step=after_step)


def killed_once(config):
    context = relight.context()

    def kill(step):
        dist.barrier()
        if (context.attempt, context.rank, step) == (1, 3, 3):
            os.kill(os.getpid(), signal.SIGKILL)

    Path(config["folder"], str(context.rank)).write_text(json.dumps(trained(config["name"], kill)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["interleaved pipeline"])
def test_a_killed_rank_goes_on_from_memory_bit_for_bit(name, tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    job = relight.Job(
        entrypoint=f"{__file__}:killed_once",
        workers=4,
        config={"name": name, "folder": str(tmp_path)},
        storage=str(tmp_path / "runs"),
    ).anchored(Path(__file__).parent)
    _, second = plain_cluster.run(job, "run").attempts

    assert (second.outcome, second.restored_from) == ("finished", "memory")
    assert second.resume.exact and not second.resume.problems
    ends = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(4)]
    assert ends == on_ranks(partial(trained, name), tmp_path / "unbroken", 4)
