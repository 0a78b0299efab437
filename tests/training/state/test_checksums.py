"""After a load, the live tensors are compared with the checksums of the save."""

import pytest
import torch
from torch import nn

import relight
from relight.errors import CheckpointMismatch
from tests.training.ranks import attempt


@pytest.fixture
def resume(tmp_path):
    """Saves a run, and gives a function that resumes it with its objects changed."""

    def train(change=lambda *_: None):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        optimizer = torch.optim.Adam(model.parameters())
        change(model, optimizer)
        for _ in relight.State(model=model, optimizer=optimizer).steps(2):
            optimizer.zero_grad()
            model(torch.randn(3, 4)).square().sum().backward()
            optimizer.step()

    attempt(train, tmp_path)
    return lambda change: attempt(lambda: train(change), tmp_path)


def test_a_load_that_leaves_out_a_buffer_is_an_error_that_names_it(resume):
    def leave_out(model, _):
        load = model.load_state_dict
        model.load_state_dict = lambda state: load(state | {"1.running_var": torch.ones(4)})

    with pytest.raises(
        CheckpointMismatch, match=r"model was loaded, its tensor 1\.running_var differs"
    ):
        resume(leave_out)


def test_a_load_that_loses_an_optimizers_moments_is_an_error(resume):
    def lose(_, optimizer):
        load = optimizer.load_state_dict
        optimizer.load_state_dict = lambda state: load(state | {"state": {}})

    with pytest.raises(CheckpointMismatch, match=r"optimizer was loaded, its tensor 0\.step"):
        resume(lose)


def test_another_type_is_no_error(resume):
    resume(lambda model, _: model.double())


def test_a_load_hook_may_change_a_tensor_but_the_resume_is_then_not_exact(resume, caplog):
    def reset(module, _):
        module.reset_running_stats()

    resume(lambda model, _: model[1].register_load_state_dict_post_hook(reset))
    assert "its tensor 1.running_mean (and 2 more) differs" in caplog.text
