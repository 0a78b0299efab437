"""Makes a Transformers `Trainer` resume, save and report through relight.

The Trainer still saves to `output_dir` as usual. relight takes its own checkpoints as well, in the
Trainer's layout, and adds under `relight/` the state that the Trainer would lose at a resume.

`checkpointer` directs the saves and the resume, by hooking the methods that `internals` lists. If
those cannot be hooked, `fallback` stores the Trainer's own checkpoints instead. `files`, `weights`
and `output_dir` write the Trainer's layout. `reader` keeps the place in the data, and `model`,
`callbacks` and `settings` keep the rest of the added state. `omissions` warns of what is still
lost, and `reporter` passes the metrics on to the controller.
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

    `resume_from_checkpoint` is used only until the run has a checkpoint of its own.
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
        # The Trainer's figure is wrong after a resume. `Checkpointer` has corrected the metric.
        return output._replace(training_loss=output.metrics["train_loss"])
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
