"""A small Trainer job in which every slip shows, and ways to stop and resume it."""

import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy
import torch
import transformers
from torch.utils.data import Dataset, IterableDataset
from transformers.trainer_callback import ExportableState

from relight.integrations.transformers import train
from tests.training.ranks import attempt


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = [torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1)]
        self.layers = torch.nn.Sequential(*layers)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, inputs, labels):
        if self.training:
            self.mean.lerp_(inputs.mean(), 0.1)
        return {"loss": (self.layers(inputs - self.mean).squeeze(1) - labels).square().mean()}


class Rows(Dataset):
    """With `noisy`, each read draws from all three global generators."""

    def __init__(self, size=10, sign=1, noisy=False):
        self.inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(0))
        self.sign, self.noisy, self.reads = sign, noisy, 0

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.reads += 1
        inputs = self.inputs[index]
        if self.noisy:
            inputs = inputs + (torch.rand(4) + random.random() + numpy.random.rand()) / 10
        return {"inputs": inputs, "labels": self.sign * inputs.sum()}


class Stream(IterableDataset):
    """It has no length, and each pass has an order of its own."""

    def __init__(self, size=10, noisy=False):
        self.rows, self.epoch = Rows(size, noisy=noisy), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(len(self.rows)), len(self.rows))
        return (self.rows[index] for index in order)


class Decay(transformers.TrainerCallback, ExportableState):
    """Shrinks a bias by what it has counted in this epoch, and freezes a layer at step 4."""

    def __init__(self):
        self.count = 0

    def on_epoch_begin(self, args, state, control, **_):
        self.count = 0

    def on_step_end(self, args, state, control, model, **_):
        self.count += 1
        model.layers[2].bias.data *= 1 - self.count / 100
        if state.global_step == 4 and args.world_size == 1:
            model.layers[0].requires_grad_(False)

    def state(self):
        return {"args": {}, "attributes": {"count": self.count}}


class Averages(transformers.TrainerCallback):
    """Keeps an average in a plain attribute, and pulls the model towards it."""

    def on_train_begin(self, args, state, control, model, **_):
        self.average = torch.optim.swa_utils.AveragedModel(model)

    def on_step_end(self, args, state, control, model, **_):
        self.average.update_parameters(model)
        state.pulls = getattr(state, "pulls", 0) + 1
        for weight, mean in zip(model.parameters(), self.average.parameters(), strict=True):
            if weight.requires_grad:
                weight.data.lerp_(mean.data, 1 / (state.pulls + 1))


class Counts(transformers.Trainer):
    """Its loss depends on an attribute that each rank changes in the middle of a step."""

    total = 0.0

    def compute_loss(self, model, inputs, *more, **options):
        if model.training:
            self.total += float(inputs["labels"].sum())
            return super().compute_loss(model, inputs, *more, **options) * (2 + self.total % 1)
        return super().compute_loss(model, inputs, *more, **options)


@dataclass
class Job:
    arguments: dict = field(default_factory=dict)
    data: object = Rows
    callbacks: object = list
    model: object = Net
    kind: type = transformers.Trainer

    def trainer(self, output_dir):
        defaults = {
            "use_cpu": True,
            "max_steps": 8,
            "learning_rate": 0.02,
            "per_device_train_batch_size": 2,
            "save_strategy": "no",
            "logging_steps": 3,
            "disable_tqdm": True,
            "report_to": "none",
        }
        torch.manual_seed(0)
        args = transformers.TrainingArguments(str(output_dir), **defaults | self.arguments)
        # The held-out labels disagree, so evaluations get worse as training goes on.
        data = {"train_dataset": self.data(), "eval_dataset": Rows(4, sign=-1)}
        trainer = self.kind(self.model(), args, **data, callbacks=self.callbacks())
        transformers.set_seed(args.process_index)
        return trainer

    def __call__(self, output_dir, train=train):
        """Train, and give all that a user could see of the result."""
        output = train(trainer := self.trainer(output_dir))
        best = trainer.state.best_model_checkpoint
        return {
            "weights": {key: value.tolist() for key, value in trainer.model.state_dict().items()},
            "step": output.global_step,
            "loss": output.training_loss,
            "logs": [untimed(entry) for entry in trainer.state.log_history],
            "best": best and str(Path(best).relative_to(output_dir)),
        }


def untimed(entry):
    return {k: v for k, v in entry.items() if not k.endswith(("_runtime", "_per_second"))}


def only_step(storage, step, copy):
    """A storage as a kill after that step's save would have left it."""
    shutil.copytree(storage / str(step), copy / str(step))
    shutil.copy(storage / f"{step}.metrics", copy)
    return copy


def run(job, storage, output_dir=None, **options):
    """One attempt, by default on a node that has nothing of any earlier `output_dir`."""
    return attempt(lambda: job(output_dir or storage / "output"), storage, **options)
