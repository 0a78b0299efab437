"""Where Lightning and Transformers save and how they go on, against a folder."""

from functools import partial

import pytest

from relight.schema.errors import ControllerError
from relight.training.session import Context
from tests.integrations import jobs
from tests.training.ranks import attempt, on_ranks, saved_steps

pytestmark = pytest.mark.slow


def steps_of_attempts(function, folder, stops):
    """Each attempt's steps, and the last one's weights."""
    taken = []
    for stop in [*stops, None]:
        taken.append([])
        result, _ = attempt(partial(function, on_step=taken[-1].append), folder, stop_at=stop)
    return taken, result[1]


def spans(*bounds):
    return [list(range(first, last + 1)) for first, last in bounds]


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2}], ids=str)
def test_lightning_stops_within_an_epoch_and_at_its_edges_and_loses_nothing(tmp_path, options):
    fit = partial(jobs.lightning_fit, **options)
    (_, unbroken), _ = attempt(fit, tmp_path / "unbroken")
    taken, weights = steps_of_attempts(fit, tmp_path / "broken", [3, 4, 8, 9, 24])
    assert taken == [*spans((1, 3), (4, 4), (5, 8), (9, 9), (10, 24)), []]
    assert weights == unbroken


def test_lightning_saves_only_between_accumulated_steps(tmp_path):
    fit = partial(jobs.lightning_fit, accumulate_grad_batches=3, val_check_interval=2)
    (_, unbroken), _ = attempt(fit, tmp_path / "unbroken")
    taken, weights = steps_of_attempts(fit, tmp_path / "broken", [1, 5])
    assert (taken, weights) == (spans((1, 1), (2, 5), (6, 9)), unbroken)


def test_lightning_gives_a_score_only_to_the_checkpoint_that_earned_it(tmp_path):
    _, session = attempt(partial(jobs.lightning_fit, epochs=2), tmp_path, every=5)
    scores = {step: metrics.get("val_step") for step, metrics in session.saves}
    assert scores == {5: None, 8: 8, 10: None, 15: None, 16: 16}
    assert [step for step, metrics in session.reports if "val_step" in metrics] == [8, 16]
    assert {step for step, metrics in session.reports if "loss" in metrics} == set(range(1, 17))


def test_lightning_that_stopped_early_stays_stopped(tmp_path):
    from lightning.pytorch.callbacks import EarlyStopping

    def fit():
        return jobs.lightning_fit(9, callbacks=[EarlyStopping("val_step", patience=1)])[0]

    assert attempt(fit, tmp_path)[0][-1] == 16
    assert attempt(fit, tmp_path)[0] == []


def test_lightning_splits_the_data_over_the_ranks(tmp_path):
    first, second = on_ranks(jobs.lightning_fit, tmp_path, 2)
    assert first == second
    assert saved_steps(tmp_path) == [4, 8, 12]


def test_transformers_stops_within_an_epoch_and_at_its_edges_and_loses_nothing(tmp_path):
    train = partial(jobs.transformers_train, tmp_path / "output")
    (_, unbroken), _ = attempt(train, tmp_path / "unbroken")
    taken, weights = steps_of_attempts(train, tmp_path / "broken", [3, 8, 10])
    assert taken == [*spans((1, 3), (4, 8), (9, 10)), []]
    assert weights == unbroken


def test_transformers_keeps_only_its_own_checkpoints_on_disk_and_scores_each_evaluation(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_steps": 7}
    train = partial(jobs.transformers_train, tmp_path / "output", **options)
    _, session = attempt(train, tmp_path, every=3)

    assert saved_steps(tmp_path) == [3, 4, 6, 7, 8, 9, 10]
    assert [step for step, metrics in session.saves if "eval_loss" in metrics] == [7, 10]
    on_disk = {folder.name for folder in (tmp_path / "output").iterdir()}
    assert on_disk == {"checkpoint-4", "checkpoint-8", "checkpoint-10"}


def test_transformers_refuses_to_train_each_rank_alone(tmp_path):
    train = partial(jobs.transformers_train, tmp_path, use_cpu=False)
    with pytest.raises(ControllerError, match="use_cpu=True"):
        attempt(train, tmp_path, context=Context(world_size=2))
