"""Writes and reads the run's checkpoints, when `loops` and `Trainer.fit` ask for that.

`checkpoint.ckpt` is Lightning's own file. `ranks/<rank>/resume.pt` holds everything else that an
exact resume needs, and `best/` holds the best models of the user's `ModelCheckpoint` callbacks.
"""

import copy
import shutil
import tempfile
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.migration.utils import migrate_checkpoint

from relight.integrations import restores
from relight.integrations.lightning import files, internals, kept_models, ranks, weights
from relight.integrations.lightning.inexact import warn
from relight.integrations.lightning.set_up import SetUp
from relight.integrations.numbers import NumberChecks
from relight.training.folders import gathered, save_folders
from relight.training.session import Checkpoint, Writer, current, rank_file
from relight.training.state.fingerprints import hashing_once
from relight.training.state.trees import dotted

FILE = "checkpoint.ckpt"
OWN_FILE = "resume.pt"
STOPPED = "relight_stopped_early"
"""The key in Lightning's file that records an early stop, in a checkpoint without `OWN_FILE`."""

Progress = dict[str, Any]
"""The state of one rank's training loop, as `FitLoop._save` builds it."""


class Checkpoints(internals.Connector):
    """Replaces Lightning's checkpoint connector, and adds each rank's own state to its file."""

    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__(trainer)
        self.may_unpickle = False
        self.progress: Progress | None = None
        """The saved state that the loop has yet to restore. It is None except during a resume."""
        self.set_up = SetUp()
        self._checks: NumberChecks | None = None
        self._is_proved_readable = False
        self._checkpoint: Checkpoint | None = None
        self._file: Path | None = None
        self._own: dict[str, Any] = {}
        """The contents of this rank's `OWN_FILE`, during a resume."""

    def begin_fit(self, may_unpickle: bool) -> None:
        self.may_unpickle, self._checks = may_unpickle, None

    @property
    def checks(self) -> NumberChecks:
        """Return the checks. They are created on first use, when the model is already wrapped."""
        assert self.trainer.model
        self._checks = self._checks or NumberChecks(self.trainer.model, self.trainer.optimizers)
        return self._checks

    def save(self, progress: Progress, metrics: dict[str, Any]) -> None:
        """Save a checkpoint. Every rank calls this."""
        trainer = self.trainer
        state = self.dump_checkpoint(weights_only=False)
        is_one_file = _is_one_torch_file(trainer.strategy)
        with hashing_once():
            self.checks.before_save(trainer.global_step)
            live = weights.add_live(trainer.lightning_module, state)
            checksums = restores.checksums_of(live, trainer.optimizers)
            entries = ranks.own_entries(trainer, state, checksums) if is_one_file else {}
        own = {
            "progress": progress,
            "entries": entries,
            # With a custom format no entries are saved, so every rank will load rank 0's tensors.
            "checksums": checksums if is_one_file or trainer.is_global_zero else {},
            "set_up": self.set_up.capture(),
            "kept_models": kept_models.capture(trainer),
        }
        states = {rank_file(trainer.global_rank, OWN_FILE): own}
        if is_one_file and trainer.is_global_zero:
            states[FILE] = state
        if not (self._is_proved_readable or self.may_unpickle):
            files.prove_readable(states)
            self._is_proved_readable = True
        writers = {name: files.writer(each) for name, each in states.items()}
        if trainer.is_global_zero:
            writers |= kept_models.best_files(trainer)
        if is_one_file:
            current().save(writers, trainer.global_step, metrics, sharded=True)
        else:
            self._save_through_folder(state, writers, metrics)

    def resume_from(self, checkpoint: Checkpoint) -> Path:
        """Fetch this rank's files, and return the path that Lightning should load."""
        lightning_files = [
            name for name in checkpoint.files if not name.startswith(("ranks/", "best/"))
        ]
        self._checkpoint, self._file = checkpoint, checkpoint.fetch(lightning_files) / FILE
        if rank_file(0, OWN_FILE) in checkpoint.files:
            self._own = self._read_own(checkpoint)
            self.progress = self._own["progress"]
        else:
            warn(
                f"the checkpoint at step {checkpoint.step} holds only Lightning's file, without "
                "the generators or the place in the data. Later ones will hold both."
            )
        return self._file

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        trainer, checkpoint = self.trainer, self._checkpoint
        if checkpoint is None or checkpoint_path != self._file:
            super().resume_start(checkpoint_path, weights_only)
            return
        loaded = self._load(checkpoint_path)
        if self.progress is None:
            trainer.should_stop = loaded.get(STOPPED, False)
            return
        ranks.put_entries(loaded, copy.deepcopy(self._own["entries"]))
        saved = self._own["kept_models"]
        if trainer.is_global_zero:
            kept_models.restore_files(trainer, loaded, saved, checkpoint, checkpoint_path)
        kept_models.relocate(trainer, loaded, saved)

    def restore_optimizers_and_schedulers(self) -> None:
        if self.progress is None:
            super().restore_optimizers_and_schedulers()
            return
        loaded, saved = self.loaded, self._own["set_up"]
        self.set_up.change_schedulers(loaded["lr_schedulers"], saved)
        super().restore_optimizers_and_schedulers()
        self.set_up.change_optimizers(saved)
        # The checksums are popped, so that `restore_again` does not hash the tensors a second time.
        weights.reload_and_verify(
            self.trainer, loaded, self._own["entries"], self._own.pop("checksums", {})
        )

    @property
    def has_dataset_places(self) -> bool:
        """Whether the checkpoint holds the consumed rows of a Ray dataset with an `id_column`."""
        names = self._checkpoint.files if self._checkpoint else ()
        return any(name.startswith("_datasets/") for name in names)

    def restore_again(self) -> None:
        """Load the checkpoint a second time, to undo what the epoch-start hooks have changed."""
        self.restore(self._file)

    def end_resume(self) -> None:
        self.set_up.restore(self._own["set_up"])
        self.progress, self._checkpoint, self._own = None, None, {}

    def _load(self, file: Path) -> dict[str, Any]:
        trainer = self.trainer
        if not _is_one_torch_file(trainer.strategy):
            super().resume_start(file, weights_only=not self.may_unpickle)
            return self.loaded
        loaded, _ = migrate_checkpoint(files.load(file, self.may_unpickle))
        for holder in (trainer.lightning_module, trainer.datamodule):  # type: ignore[attr-defined]
            # Saved hyperparameters that need pickled code are loaded as None. The current ones
            # replace them, since an `on_load_checkpoint` hook may read them.
            if holder is not None and loaded.get(holder.CHECKPOINT_HYPER_PARAMS_KEY, {}) is None:
                loaded[holder.CHECKPOINT_HYPER_PARAMS_KEY] = holder.hparams
        self.set_loaded(file, loaded)
        return loaded

    def _read_own(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Read this rank's file. A new rank gets rank 0's file, without the random generators."""

        def read(rank: int) -> dict[str, Any]:
            name = rank_file(rank, OWN_FILE)
            return files.load(checkpoint.fetch([name]) / name, self.may_unpickle)

        rank, world_size = current().context.rank, current().context.world_size
        saved_ranks = sum(name.endswith(f"/{OWN_FILE}") for name in checkpoint.files)
        is_resized = rank == 0 and saved_ranks not in (1, world_size)
        if is_resized and (
            own := [key for key in read(1)["entries"] if key[0] not in ranks.WEIGHTS]
        ):
            warn(
                f"{', '.join(map(dotted, own))} differed by rank, and the number of workers has "
                "changed. Ranks that stay keep theirs, and a new rank gets rank 0's."
            )
        if rank < saved_ranks:
            return read(rank)
        from_rank_0 = read(0)
        from_rank_0["progress"]["generators"] = None
        return from_rank_0

    def _save_through_folder(
        self, state: dict[str, Any], writers: dict[str, Writer], metrics: dict[str, Any]
    ) -> None:
        """Have the strategy write its own format into a temporary folder, and save that folder."""
        trainer = self.trainer
        # Sharded strategies have every rank write to the path that rank 0 was given.
        folder = Path(gathered(tempfile.mkdtemp() if trainer.is_global_zero else "")[0])
        try:
            for name, write in writers.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("wb") as stream:
                    write(stream)  # type: ignore[arg-type]
            trainer.strategy.save_checkpoint(state, folder / FILE)
            save_folders(folder, step=trainer.global_step, metrics=metrics, remove=True)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _is_one_torch_file(strategy: Strategy) -> bool:
    """Return whether Lightning saves with one `torch.save`, and not in a custom format."""
    plugin: object = strategy.checkpoint_io
    if isinstance(plugin, AsyncCheckpointIO):
        plugin = plugin.checkpoint_io
    is_standard = type(strategy).save_checkpoint is Strategy.save_checkpoint
    return is_standard and type(plugin) is TorchCheckpointIO
