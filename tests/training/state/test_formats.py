"""Every release restores what an earlier one's State saved. Never regenerate a fixture."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import relight
from tests.training.fixture_program import train, train_with_more
from tests.training.ranks import on_ranks, saved_steps

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize(
    ("fixture", "program"), [("format-1-state", train), ("format-2", train_with_more)]
)
def test_a_stored_checkpoint_goes_on_like_an_unbroken_run(tmp_path, fixture, program):
    stored = shutil.copytree(FIXTURES / fixture, tmp_path / "stored")
    assert saved_steps(stored) == [3]

    resumed, unbroken = (on_ranks(program, tmp_path / each, 2) for each in ("stored", "unbroken"))
    assert resumed == [steps[3:] for steps in unbroken]
    assert len(resumed[0]) == 3 and resumed[0] != resumed[1]


@pytest.mark.parametrize("rank", range(4))
def test_every_rank_finds_its_pieces_in_indexes_that_name_no_mesh(rank):
    """Four ranks saved both models, and only the models' files are kept.

    One is a layer with one row under FSDP2. The other has had four steps under FSDP2 over tensor
    parallelism, with its embedding outside the plan.
    """
    torch.manual_seed(0)
    one_row = nn.Linear(2, 1)
    torch.manual_seed(0)
    trained = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 16), nn.Linear(16, 8))
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.01)
    for _ in range(4):
        optimizer.zero_grad()
        trained(torch.arange(4)).square().mean().backward()
        optimizer.step()
    for name, model in {"empty-pieces": one_row, "submeshes": trained}.items():
        stored = relight.State.read(FIXTURES / "format-2-shards" / name, "model", rank=rank)
        torch.testing.assert_close(stored, model.state_dict())
