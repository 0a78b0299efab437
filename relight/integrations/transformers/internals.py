"""Every private name of the Trainer that relight relies on, and the means to hook its methods.

Hooks are needed because no callback sees the place in the data, the running loss or the end of a
step's evaluation. Transformers has had these names since 5.3, and pyproject.toml sets an upper
bound on its version.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import transformers
from packaging.version import Version
from transformers import Trainer
from transformers.trainer_utils import has_length

# The methods that relight hooks.
PLAN = "set_initial_training_values"
"""This method returns the epochs and the steps per epoch first, and `max_steps` last."""
CREATE_SCHEDULER = "create_scheduler"
READ_BATCHES = "get_batch_samples"
LOG = "log"
AFTER_STEP_OR_EPOCH = "_maybe_log_save_evaluate"
LOAD_GENERATORS = "_load_rng_state"
LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"
CHOOSE_PLACE = "_init_training_state"
"""This method returns the epoch to start in and the number of batches to skip."""

# The methods that a subclass may have overridden.
LOAD_MODEL = "_load_from_checkpoint"
SAVE_OPTIMIZER = "_save_optimizer_and_scheduler"
LOOP_METHODS = ("_inner_training_loop", "_run_epoch")
SAVING_METHODS = (
    "save_model",
    "_save",
    "_save_checkpoint",
    SAVE_OPTIMIZER,
    "_save_rng_state",
    "_save_scaler",
)
RUNNING_SUMS = ("current_flos", "_tr_loss", "_total_loss_scalar", "_globalstep_last_logged")
"""The attributes in which the Trainer keeps its running totals between logs."""


@contextmanager
def replaced(target: object, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of one object within the block. The object's class is unchanged."""
    own = vars(target)
    had_it, earlier = name in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if had_it:
            own[name] = earlier
        else:
            del own[name]


def hooked(trainer: Trainer, name: str, hook: Callable[..., Any]) -> AbstractContextManager[None]:
    """Turn calls of a method into `hook(method, *arguments)`."""
    return replaced(trainer, name, functools.partial(hook, getattr(trainer, name)))


def overrides(trainer: Trainer, *methods: str) -> bool:
    """Return whether a subclass, or the instance itself, has replaced any of these methods."""
    return any(
        getattr(getattr(trainer, name), "__func__", None) is not getattr(Trainer, name)
        for name in methods
        if hasattr(Trainer, name)
    )


def obstacle(trainer: Trainer) -> str | None:
    """Return why the training loop cannot be hooked and how to fix that, or None if it can be."""
    release = transformers.__version__
    if not all(hasattr(Trainer, name) for name in (CHOOSE_PLACE, *LOOP_METHODS)):
        return f"Transformers {release} is too old: install 5.3 or later"
    # Earlier releases carry the gradients of a stream's last batches over into the next epoch.
    accumulates = trainer.args.gradient_accumulation_steps > 1
    if (
        accumulates
        and not has_length(trainer.train_dataset)
        and Version(release) < Version("5.27.1")
    ):
        return f"Transformers {release} is too old for a stream with accumulation: install 5.27.1"
    for name in LOOP_METHODS:
        code = getattr(inspect.unwrap(getattr(trainer, name)), "__code__", None)
        # An override whose code mentions the method's name is assumed to call the base class.
        if code and overrides(trainer, name) and name not in code.co_names:
            return f"{type(trainer).__name__} replaces {name}(): have it call the Trainer's"
    return None


def has_adapters(model: object) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def running_sums(trainer: Trainer) -> dict[str, Any]:
    return {name: getattr(trainer, name) for name in RUNNING_SUMS}


def restore_running_sums(trainer: Trainer, sums: dict[str, Any]) -> None:
    vars(trainer).update(sums, _tr_loss=sums["_tr_loss"].to(trainer.args.device))


def total_loss(trainer: Trainer) -> float:
    return trainer._total_loss_scalar


def save_without_weights(trainer: Trainer, folder: Path) -> None:
    """Write the model's configuration, the tokenizer and the arguments."""
    trainer._save(str(folder), state_dict={})


def save_aside(trainer: Trainer, parent: Path) -> None:
    """Have the Trainer write `checkpoint-<step>` under `parent`, without changing its own state."""
    state = copy.deepcopy(trainer.state)
    state.best_global_step = None  # or the Trainer would look for its best model under `parent`
    with (
        replaced(trainer, "state", state),
        replaced(trainer, "current_flos", trainer.current_flos),
        replaced(trainer, "_get_output_dir", lambda trial=None: str(parent)),
        replaced(trainer, "_push_from_checkpoint", lambda folder: None),
    ):
        trainer._save_checkpoint(trainer.model_wrapped, None)
