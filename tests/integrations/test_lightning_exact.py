"""A Lightning run that goes on from any of its checkpoints, on a new node, equals the unbroken."""

import itertools
import os
import random
from collections import UserDict
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.integrations.lightning_jobs import (
    ROWS,
    Model,
    Rows,
    StatefulStream,
    Stream,
    assert_exact,
    fit,
    on_new_node,
    one_cycle,
    only,
    resumes,
    sample,
    shuffled,
)
from tests.training.ranks import on_ranks, saved_steps

pytestmark = pytest.mark.slow


class DrawsEachBatch:
    def __len__(self):
        return 4

    def __iter__(self):
        return (torch.randint(ROWS, (3,)).tolist() for _ in range(4))


class CountsItsEpochs:
    epoch = 0

    def __len__(self):
        return ROWS

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(ROWS), ROWS))


class OwnNoise(Rows):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __getitem__(self, row):
        return sample(row, self.generator.random())


def in_user_dict(samples):
    """Like a tokenizer's batch, it cannot be loaded without pickled code, so it is not kept."""
    return UserDict(rows=torch.stack(samples))


def stateful(dataset, **options):
    return StatefulDataLoader(dataset, batch_size=3, **options)


def hugging_face(buffer_size=0, **options):
    import datasets

    stream = datasets.Dataset.from_dict({"row": range(ROWS)}).to_iterable_dataset(num_shards=2)
    stream = stream.shuffle(seed=0, buffer_size=buffer_size) if buffer_size else stream
    return stateful(stream, collate_fn=stack_rows, **options)


def stack_rows(rows):
    return torch.stack([sample(row["row"]) for row in rows])


def weighted():
    return WeightedRandomSampler(range(1, ROWS + 1), ROWS)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
LOADERS = {
    "shuffled": shuffled,
    "workers": partial(shuffled, num_workers=2),
    "quiet workers": lambda: DataLoader(Rows(False), 3, True, num_workers=1, prefetch_factor=1),
    "own generators, workers": lambda: DataLoader(OwnNoise(), 3, num_workers=1, prefetch_factor=1),
    "persistent": lambda: DataLoader(Rows(False), 3, shuffle=True, **PERSISTENT),
    "own generators": lambda: DataLoader(
        OwnNoise(), 3, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "batch sampler": lambda: DataLoader(Rows(), batch_sampler=DrawsEachBatch()),
    "counting sampler": lambda: DataLoader(Rows(), 3, sampler=CountsItsEpochs()),
    "two that cycle": lambda: [shuffled(), DataLoader(Rows(size=4), 2, shuffle=True)],
    "stream": lambda: DataLoader(Stream(), 3),
    "stream, workers": lambda: DataLoader(Stream(), 3, num_workers=2),
    "stateful": lambda: stateful(Rows(), shuffle=True),
    "stateful, weighted": lambda: stateful(Rows(), sampler=weighted()),
    "stateful, workers": lambda: stateful(Rows(False), shuffle=True, num_workers=2),
    "stateful, noisy workers": lambda: stateful(Rows(), shuffle=True, num_workers=2),
    "stateful, persistent": lambda: stateful(Rows(False), shuffle=True, **PERSISTENT),
    "stateful stream": lambda: stateful(StatefulStream()),
    "stateful stream, workers": lambda: stateful(StatefulStream(), num_workers=2),
    "stateful stream, objects": lambda: stateful(StatefulStream(), collate_fn=in_user_dict),
    "stateful, plain stream": lambda: stateful(Stream()),
    "hugging face": hugging_face,
    "hugging face, shuffled": partial(hugging_face, 4),
    "hugging face, persistent": partial(hugging_face, **PERSISTENT),
}


@pytest.mark.parametrize("name", LOADERS)
def test_each_kind_of_loader_goes_on_at_its_place(tmp_path, name):
    unbroken, resumed = resumes(partial(fit, LOADERS[name], max_epochs=3), tmp_path, (3, 6))
    assert unbroken.end["place"] == (12, 3)
    assert_exact(unbroken, resumed)


class ByEpoch(Model):
    """Does in the hooks of an epoch what the epoch depends on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("epochs", torch.zeros(()))
        self.generator = torch.Generator().manual_seed(0)

    def on_train_epoch_start(self):
        self.epochs += torch.rand(())
        self.scale = self.current_epoch + 1

    def on_train_batch_end(self, *_):
        self.note(self.scale, torch.rand((), generator=self.generator).item())
        if self.global_step == 2:
            self.network[0].requires_grad_(False)
            self.network[1].eval()

    def on_train_end(self):
        self.epochs += 100


class Reloading(Model):
    def train_dataloader(self):
        return DataLoader(Rows(size=random.choice([6, 9]) + 3 * self.current_epoch), 3, True)


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        # The second optimizer adds up the gradients of three batches.
        is_due = self.trainer.fit_loop.total_batch_idx % 3 == 2
        for optimizer in self.optimizers()[: 1 + is_due]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.network[index].parameters()) for index in (0, 3)]


class Scoring(Model):
    """Two of its metrics share a state, and the third keeps outputs that require gradients."""

    def __init__(self):
        super().__init__()
        kinds = torchmetrics.Accuracy, torchmetrics.F1Score, torchmetrics.AUROC
        self.scores = torchmetrics.MetricCollection([kind("binary") for kind in kinds])

    def training_step(self, batch):
        self.scores.update(self.network(batch)[:, 0].sigmoid(), (batch[:, 1] > 0).long())
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        return super().training_step(batch)


class Exporting(Model):
    """Starts from given weights, and exports rounded ones without its frozen layer."""

    strict_loading = False

    def __init__(self):
        super().__init__()
        self.network[0].requires_grad_(False)

    def on_fit_start(self):
        self.network[3].bias.data.fill_(1)

    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"].items()
        checkpoint["state_dict"] = {k: v.half() for k, v in weights if "network.0" not in k}


class Head(Model):
    def configure_optimizers(self):
        return torch.optim.Adam(self.network[1:].parameters())


class Unfreezes(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.network[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.network[0], optimizer)


def watching(monitor="val_distance"):
    return [
        callbacks.EarlyStopping(monitor, patience=2, check_on_train_epoch_end=False),
        callbacks.ModelCheckpoint(monitor=monitor),
    ]


KEEPING = {"enable_checkpointing": True}
PROGRAMS = {
    "accumulation": {"accumulate_grad_batches": 3, "val_check_interval": 2},
    "accumulation by epoch": {
        "callbacks": lambda: [callbacks.GradientAccumulationScheduler({1: 2})]
    },
    "one cycle": {"model": partial(Model, one_cycle), "loader": LOADERS["stateful"]},
    "max_steps": {"max_epochs": -1, "max_steps": 10, "limit_train_batches": 3},
    "validation by step": {"val_check_interval": 3, "check_val_every_n_epoch": None},
    "persistent validation": {"val": LOADERS["persistent"], "num_sanity_val_steps": 0},
    "early stop": {"callbacks": watching, "max_epochs": 9, **KEEPING},
    "early stop in an epoch": {"callbacks": watching, "val_check_interval": 1, **KEEPING},
    "defaults": {"logger": True, "enable_progress_bar": True, **KEEPING},
    "hooks": {"model": ByEpoch},
    "reloading": {
        "model": Reloading,
        "loader": lambda: None,
        "reload_dataloaders_every_n_epochs": 2,
        "max_epochs": 3,
    },
    "collection of metrics": {"model": Scoring},
    "manual": {"model": Manual},
    "fine-tuning": {"callbacks": lambda: [Unfreezes()], "model": Head, "max_epochs": 3},
    "weight averaging": {"callbacks": lambda: [callbacks.EMAWeightAveraging(decay=0.5)]},
    "exporting": {"model": Exporting},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_of_program_goes_on_as_if_unbroken(tmp_path, name):
    unbroken, resumed = resumes(partial(fit, **PROGRAMS[name]), tmp_path, (2, 3, -1))
    if name.startswith("early stop"):
        assert unbroken.end["stopping"] == (2, 0)
        assert unbroken.end["best"][0] == "epoch=0-step=4.ckpt"
    assert_exact(unbroken, resumed)


@pytest.mark.parametrize("name", ["shuffled", "hugging face"])
def test_a_run_that_is_stopped_after_each_step_equals_plain_lightning(tmp_path, name):
    program = partial(fit, LOADERS[name])
    for step in range(1, 9):
        assert on_new_node(program, tmp_path, stop_at=step) is None
    plain = on_new_node(partial(program, trainer=pl.Trainer), tmp_path)
    assert saved_steps(tmp_path) == list(range(1, 9))
    assert on_new_node(program, tmp_path).end == plain.end


def eager_plateau(model, optimizer):
    """Lowers the rate on rank 1 alone, as a metric that is not shared may."""
    mode = "max" if model.global_rank == 1 else "min"
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, 0.5, patience=0)
    return {"scheduler": scheduler, "monitor": "loss"}


ON_RANKS = {
    "sampler": {"loader": lambda: DataLoader(Rows(size=18), 2, shuffle=True)},
    "stateful": {
        "loader": lambda: StatefulDataLoader(Rows(size=24), 2, shuffle=True),
        "model": partial(Model, one_cycle, sync=False),
        "callbacks": partial(watching, "val_loss"),
        "accumulate_grad_batches": 2,
        **KEEPING,
    },
    "drifting": {"model": partial(Model, eager_plateau, sync=False), "max_epochs": 5},
    "stream": {"loader": lambda: StatefulDataLoader(StatefulStream(), 2)},
    "weight averaging": PROGRAMS["weight averaging"],
}


def on_each_rank(storage):
    os.environ["OMP_NUM_THREADS"] = "1"  # or DDP's launcher would choose, in the first fit alone
    return [resumes(partial(fit, **job), storage / name, (0, 2)) for name, job in ON_RANKS.items()]


def test_each_of_three_ranks_goes_on_as_if_unbroken(tmp_path):
    ranks = on_ranks(partial(on_each_rank, tmp_path), tmp_path, 3)
    for first, second in zip(ranks[0], ranks[1], strict=True):
        assert first[0].trace[0] != second[0].trace[0]
    assert (
        ranks[0][2][0].end["weights"]["network.0.bias"]
        != ranks[1][2][0].end["weights"]["network.0.bias"]
    )
    for unbroken, resumed in itertools.chain(*ranks):
        assert_exact(unbroken, resumed)

    alone = on_new_node(partial(fit, **ON_RANKS["drifting"]), only(3, tmp_path / "drifting"))
    assert "lr_schedulers" in alone.warnings[0] and "differed by rank" in alone.warnings[0]
    assert "on each of 3 workers, and has 4 on each of 1" in alone.warnings[1]
    assert alone.end["place"] == (3 + 2 + 3 * 4, 5)
