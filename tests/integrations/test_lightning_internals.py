"""Lightning's private parts do what `internals` relies on. Run these before raising its version."""

import inspect

import lightning.pytorch as pl
import pytest
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from torch.utils.data import DataLoader

from relight.integrations.lightning import checkpoints, fetcher, internals, loops
from tests.integrations.lightning_jobs import QUIET, Model, Rows, shuffled

pytestmark = pytest.mark.slow


class OwnFetcher(internals.PrefetchingFetcher):
    pass


def fitted(callback=None, **options):
    """Lightning's own Trainer, with nothing of relight but the classes of `internals`."""
    callbacks = [callback] if callback else []
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, **QUIET | options)
    internals.Connector(trainer).install()
    epoch_loop, trainer.fit_loop = (
        trainer.fit_loop.epoch_loop,
        internals.FitLoop(trainer, OwnFetcher),
    )
    trainer.fit_loop.epoch_loop, epoch_loop.val_loop = epoch_loop, internals.ValLoop(trainer)
    trainer.fit(Model(), shuffled(), DataLoader(Rows(size=3), 3))
    return trainer


@pytest.mark.parametrize(
    ("ours", "methods"),
    [
        (loops.EpochLoop, "reset on_run_start advance on_advance_end"),
        (loops.ValLoop, "reset"),
        (loops.FitLoop, "done setup_data on_run_start on_run_end on_advance_start"),
        (checkpoints.Checkpoints, "resume_start"),
        (fetcher.Fetcher, "setup __iter__ __next__"),
    ],
)
def test_the_methods_that_relight_overrides_are_still_there(ours, methods):
    base = next(kind for kind in ours.__mro__ if kind.__module__.startswith("lightning."))
    for name in methods.split():
        mine, theirs = (inspect.getattr_static(kind, name) for kind in (ours, base))
        mine, theirs = (inspect.signature(getattr(each, "fget", each)) for each in (mine, theirs))
        assert list(mine.parameters) == list(theirs.parameters), name


def test_the_loop_reads_with_the_given_fetcher_and_knows_its_loaders():
    seen = []

    def note(trainer, _):
        loop, val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        epochs = loop.train_loaders_epoch, val_loop.loaders_epoch
        seen.append((type(loop.fetcher), epochs, len(val_loop.loaders), loop.is_reload_due))

    noting = LambdaCallback(on_train_epoch_end=note)
    loop = fitted(noting, max_epochs=2, reload_dataloaders_every_n_epochs=1).fit_loop
    assert seen == [(OwnFetcher, (0, 0), 1, False), (OwnFetcher, (1, 1), 1, False)]
    assert loop.is_reload_due and loop.has_train_loaders
    loop.forget_train_loaders()
    assert loop.trainer.train_dataloader is None


def test_a_checkpoint_that_is_set_is_restored_and_the_restart_can_be_forgotten():
    trainer = fitted(max_steps=2)
    (connector := internals.Connector(trainer)).install()
    connector.set_loaded(state := connector.dump_checkpoint())
    assert connector.loaded is state

    loop = trainer.fit_loop
    loop.load_state_dict(state["loops"]["fit_loop"])
    assert "_combined_loader_states_to_load" in vars(loop) and loop.restarting
    loop.end_own_restart()
    assert not loop.restarting and loop.epoch_loop.restarting
    loop.forget_restart()
    assert not (loop.epoch_loop.restarting or loop.epoch_loop.val_loop.restarting)


def test_only_a_tuners_finder_counts_as_tuning(tmp_path):
    trainer, seen = pl.Trainer(default_root_dir=tmp_path, **QUIET), []
    trainer.fit = lambda *_, **__: seen.extend(map(internals.is_tuning, trainer.callbacks))
    Tuner(trainer).lr_find(Model(), shuffled())
    assert seen == [True] and not internals.is_tuning(LearningRateFinder())


def test_the_attributes_that_are_named_exist():
    assert set(internals.UNSAVED_OF_MODEL_CHECKPOINT) <= vars(ModelCheckpoint()).keys()
    averaging = pl.callbacks.WeightAveraging()
    assert "_average_model" in vars(averaging)


def test_a_loader_is_measured_without_being_read():
    combined = CombinedLoader(DataLoader(rows := Rows(is_noisy=False), batch_size=3))
    internals.measure(combined)
    assert (len(combined), rows.reads) == (4, 0)


def test_logged_sums_can_be_put_into_another_trainer():
    saved = []
    capturing = LambdaCallback(on_train_batch_end=lambda at, *_: saved.append(internals.logged(at)))
    module = fitted(capturing, max_steps=2).lightning_module
    other = pl.Trainer(accelerator="cpu", **QUIET)
    other.strategy.connect(module)
    internals.set_logged(other, saved[-1])
    loss = internals.logged(other)[1]["training_step.loss"]["state"]
    assert loss.keys() == set(internals.RESULT_STATE) and loss["cumulated_batch_size"] == 6
    assert "loss" in other.callback_metrics
