"""Which checkpoints to let go. Order is the log's, never a file's time."""

from relight.schema.job import Checkpoints
from relight.schema.run import Commit, Run, best_of


def surplus(
    run: Run, settings: Checkpoints, new: Commit | None = None, pinned: int | None = None
) -> tuple[int, ...]:
    """The indexes of the commits to retire, once `new` has joined them."""
    commits = [*run.checkpoints]
    passed = []
    if new:
        commits.append(new.model_copy(update={"index": run.log_length}))
        passed = [aside.commit for aside in run.set_aside if aside.commit.step <= new.step]
    last_at_step = {commit.step: commit.index for commit in commits}
    current = [commit for commit in commits if last_at_step[commit.step] == commit.index]
    kept = {pinned, *(commit.index for commit in current[-settings.keep :])}
    if settings.best and (best := best_of(current, settings.best)):
        kept.add(best.index)
    return tuple(sorted({commit.index for commit in (*commits, *passed)} - kept))
