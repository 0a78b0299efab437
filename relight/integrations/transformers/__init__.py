"""Has a Transformers `Trainer` resume, save and report through relight.

The Trainer saves to `output_dir` as it would alone. relight takes checkpoints of its own beside
that, in the Trainer's layout, and adds under `relight/` what the Trainer forgets at a resume.

The `checkpointer` directs saves and the resume, through the Trainer's private methods in
`internals`. Where those cannot be hooked, `fallback` stores the Trainer's own checkpoints. `files`,
`weights` and `output_dir` write the Trainer's layout. `reader`, `model`, `callbacks` and `settings`
keep what it forgets. `omissions` warns of what is still lost, and `reporter` passes on the metrics.
"""

from contextlib import ExitStack
from typing import Any

from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from relight.integrations.transformers import fallback, internals
from relight.integrations.transformers.checkpointer import Checkpointer
from relight.training import calls
from relight.training.session import current, not_exact, warn


def train(trainer: Trainer, **options: Any) -> TrainOutput:
    """Call this in place of `trainer.train(**options)`. Subclasses of `Trainer` work too.

    A `resume_from_checkpoint` serves only until the run has a checkpoint of its own.
    """
    _check(trainer.args)
    if checkpoint := calls.restore():
        options["resume_from_checkpoint"] = str(checkpoint.path)
    if obstacle := internals.obstacle(trainer):
        say = not_exact if checkpoint else warn
        say(
            f"{obstacle}. Until then a resume may lose the callbacks' state, the best model and "
            "the place in the data, and saves are slower."
        )
        return fallback.train(trainer, **options)
    with ExitStack() as undo:
        Checkpointer(trainer, checkpoint).attach(undo)
        output = trainer.train(**options)
    if checkpoint and isinstance(output, TrainOutput) and "train_loss" in output.metrics:
        return output._replace(training_loss=output.metrics["train_loss"])  # of the whole run
    return output


def _check(args: TrainingArguments) -> None:
    workers = calls.context().world_size
    if args.world_size != workers:
        current().mistake(
            f"the job has {workers} workers, but each Trainer would train alone. "
            "On CPUs, give TrainingArguments use_cpu=True."
        )
    if args.save_only_model:
        current().mistake("save_only_model leaves out what a resume needs: turn it off.")
