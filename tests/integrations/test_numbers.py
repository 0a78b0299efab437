"""Under Lightning and Transformers too, wrong numbers are never saved."""

from functools import partial

import pytest
import torch

import relight
from relight.schema.errors import RelightError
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
