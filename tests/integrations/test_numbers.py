"""Under Lightning and Transformers too, wrong numbers are never saved."""

from functools import partial

import pytest
import torch

import relight
from relight.errors import RelightError
from relight.training.session import current
from tests.training.ranks import on_ranks, saved_steps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def spoil(fault, weight, optimizer):
    if fault == "overflow":
        optimizer.state[weight]["exp_avg_sq"].fill_(float("inf"))
    elif fault == "nan":
        weight.data.fill_(float("nan"))
    elif relight.context().rank == 1:
        weight.data.view(torch.int32).view(-1)[0] ^= 64


def under_lightning(fault, folder):
    import lightning

    from relight.integrations.lightning import Trainer

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            if self.global_step == 2:
                spoil(fault, self.layer.weight, self.trainer.optimizers[0])
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_steps=6, default_root_dir=folder, **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(20, 1)))


def under_transformers(fault, folder):
    import transformers as t

    from relight.integrations.transformers import train

    class Spoiler(t.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            if state.global_step == 3:
                spoil(fault, model.transformer.wpe.weight, optimizer)

    model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1))
    arguments = t.TrainingArguments(folder, use_cpu=True, max_steps=6, save_strategy="no")
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 200
    train(t.Trainer(model, arguments, train_dataset=rows, callbacks=[Spoiler()]))


def error_of(framework, fault, folder):
    current().compares_replicas = True
    try:
        framework(fault, str(folder))
    except RelightError as error:
        return type(error).__name__
    return None


@pytest.mark.parametrize("framework", [under_lightning, under_transformers])
@pytest.mark.parametrize(
    ("fault", "error"), [("overflow", "Diverged"), ("nan", "Diverged"), ("flip", "ReplicasDiffer")]
)
def test_the_last_healthy_checkpoint_stays_the_newest(tmp_path, framework, fault, error):
    work = partial(error_of, framework, fault, tmp_path / "own")
    assert on_ranks(work, tmp_path / "run", 2, every=2) == [error] * 2
    assert saved_steps(tmp_path / "run") == [2]


def rescaled_table(framework, folder):
    """Each rank's forward pass rescales the rows that it has looked up."""
    current().compares_replicas = True
    torch.manual_seed(0)
    table, rows = torch.nn.Embedding(32, 4, max_norm=0.1), torch.arange(32)
    if framework == "lightning":
        import lightning

        from relight.integrations.lightning import Trainer

        class Model(lightning.LightningModule):
            def training_step(self, batch):
                return self.table(batch).sum()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        (model := Model()).table = table
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(max_steps=6, default_root_dir=folder, **options)
        trainer.fit(model, torch.utils.data.DataLoader(rows))
    else:
        import transformers as t

        from relight.integrations.transformers import train

        class Network(torch.nn.Module):
            def forward(self, ids):
                return {"loss": self.table(ids).sum()}

        (network := Network()).table = table
        arguments = t.TrainingArguments(
            folder, use_cpu=True, max_steps=6, per_device_train_batch_size=1, save_strategy="no"
        )
        train(t.Trainer(network, arguments, train_dataset=[{"ids": row} for row in rows]))
    return table.weight.tolist()


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_ranks_that_the_model_sets_apart_train_on_and_resume_with_their_own(tmp_path, framework):
    work = partial(rescaled_table, framework, str(tmp_path / "own"))
    unbroken = on_ranks(work, tmp_path / "unbroken", 2, every=2)
    on_ranks(work, tmp_path / "run", 2, stop_at=4)
    assert unbroken[0] != unbroken[1]
    assert on_ranks(work, tmp_path / "run", 2) == unbroken
