"""What State makes of a GPU's error, and of objects that hold only a rank's share."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import relight
from relight.errors import CheckpointMismatch, DeviceFailed
from tests.training.ranks import attempt


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("CUDA error: unspecified launch failure", DeviceFailed),
        (
            "Error(s) in loading state_dict:\n\tWhile copying: ('HIP error: no device',)",
            DeviceFailed,
        ),
        ("CUDA error: out of memory", RuntimeError),
        ("size mismatch for weight", CheckpointMismatch),
    ],
)
def test_a_gpus_error_while_loading_is_no_mismatch(message, raised, tmp_path):
    class Failing(torch.nn.Linear):
        def load_state_dict(self, state):
            raise RuntimeError(message)

    attempt(lambda: list(relight.State(model=torch.nn.Linear(1, 1)).steps(1)), tmp_path)
    with pytest.raises(raised):
        attempt(lambda: relight.State(model=Failing(1, 1)), tmp_path)


def test_fsdp1_and_a_zero_that_updates_in_the_backward_pass_are_refused(tmp_path):
    from torch.distributed.fsdp import FullyShardedDataParallel

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.Linear(1, 1)
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, overlap_with_ddp=True)
        inner = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        for target, words in (
            (zero, "Leave out overlap_with_ddp"),
            (torch.nn.Sequential(inner), "a part of it, which uses FullySharded"),
        ):
            with pytest.raises(relight.ControllerError, match=words):
                attempt(lambda target=target: relight.State(it=target), tmp_path)
    finally:
        dist.destroy_process_group()


def test_a_list_of_modules_is_refused_with_the_way_to_give_them(tmp_path):
    with pytest.raises(TypeError, match=r"a list of objects with state dicts.*ModuleList"):
        attempt(lambda: relight.State(stages=[torch.nn.Linear(1, 1)]), tmp_path)
