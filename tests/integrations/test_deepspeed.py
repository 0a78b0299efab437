"""The manual's loop for DeepSpeed, with a rank killed."""

import textwrap

import pytest

import relight
from tests.exporting.test_export import read
from tests.test_manual import shown

JOB = """
import torch
from torch.nn.functional import cross_entropy

def train():
    import deepspeed

    # On the CPU, DeepSpeed would first compile an all-reduce over shared memory, which is slow.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(100, 4), torch.randint(2, (100,)))
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 2))
    optimizer, total = torch.optim.AdamW(model.parameters(), lr=0.1), 7
    deepspeed_config = dict(train_batch_size=16, zero_optimization=dict(stage=2))

    @model.register_forward_pre_hook
    def die_in_step_6(*_):
        if on(rank=1) and step == 6 and not flag("unbroken"):
            wait_for("committed")
            die()

{page}
    assert engine.zero_optimization_stage() == 2
    note(weights={{key: each.tolist() for key, each in model.state_dict().items()}})
"""


@pytest.mark.slow
@pytest.mark.plain
def test_zero_2_ends_as_if_it_had_not_been_killed(project, tmp_path):
    def kill_once_saved():
        project.until(lambda run: run.checkpoints)
        project.raise_flag("committed")

    [page] = shown("docs/integrations/deepspeed.md")
    code = JOB.format(page=textwrap.indent(page, "    "))
    env = {"DS_ACCELERATOR": "cpu", "TRITON_CACHE_DIR": str(tmp_path)}
    job = project.job(code, workers=2, backend="gloo", checkpoint={"every_steps": 4}, env=env)
    run = project.run(job, kill_once_saved)
    assert run.status == "FINISHED", run.error
    assert "SIGKILL" in run.attempts[0].error.message
    assert [attempt.from_step for attempt in run.attempts] == [0, 4]

    project.raise_flag("unbroken")
    project.run_id += "-unbroken"
    assert len(project.run(job).attempts) == 1
    first, *others = (note["weights"] for note in project.notes("weights"))
    assert others == [first] * 3
    exported = read(relight.export(project.storage, run.run_id, tmp_path / "model"))
    assert {key: each.tolist() for key, each in exported.items()} == first
