"""A quick share of the generated programs. `python -m tests.training.programs` tries more."""

from functools import partial

import pytest

from relight.training.data.reader import Reader
from relight.training.state.place import PlacePart
from relight.training.state.variables.restoring import Restorer
from tests.training.programs.hunt import hunt
from tests.training.ranks import attempt, on_ranks


def test_generated_programs_end_as_if_they_had_not_been_killed(tmp_path):
    found, _ = attempt(partial(hunt, range(30)), tmp_path)
    assert not found.failures, str(found)
    assert all(found.counts[f"resumes from {each}"] for each in ("peer", "memory", "storage"))


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "seeds"), [(2, range(100, 105)), (3, range(200, 202))])
def test_so_they_do_on_every_rank_of_a_group(tmp_path, workers, seeds):
    found = on_ranks(partial(hunt, seeds), tmp_path, workers)[0]
    assert not found.failures, str(found)
    assert any(name.startswith("resumes from") for name in found.counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "bug"),
    [
        (Restorer, "put_back", lambda self, saved: {}),
        (PlacePart, "rewind_to", lambda self, name: None),
        (Reader, "_open", lambda self, skipped=0, start=Reader._open: start(self, min(skipped, 1))),
    ],
    ids=["variables are not put back", "an epoch begins with other draws", "a batch is repeated"],
)
def test_they_find_a_planted_bug(tmp_path, monkeypatch, owner, method, bug):
    """The first test shows that these programs pass without the bug."""
    monkeypatch.setattr(owner, method, bug)
    findings = (attempt(partial(hunt, [seed]), tmp_path)[0] for seed in range(30))
    assert "relight.State(" in str(next(each for each in findings if each.failures))
