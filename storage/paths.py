"""The layout of storage: the names of a run's files, and the rules for run ids and model names.

Paths are relative to the run's folder, except for `MODELS`, which is beside the runs.
"""

import re
import secrets
from datetime import UTC, datetime

from relight.errors import Refused
from relight.run.model import now

LOG = "log"
SUMMARY = "summary.json"
CHECKPOINTS = "checkpoints"
LINES = "output"
POINTS = "metrics"
OUTPUTS = "outputs"
CODE = "code"
# The dot keeps a hold that is left in a deleted run's folder from blocking the reuse of its id.
HOLDS = ".holds"
MODELS = "_models"
MAX_ID_BYTES = 230


def new_run_id(name: str, unique: str | None = None, at: datetime | None = None) -> str:
    time = (at or now()).astimezone(UTC)
    return f"{name}-{time:%Y%m%d-%H%M%S}-{unique or secrets.token_hex(3)}"


def trial_id(sweep_id: str, number: int) -> str:
    return f"{sweep_id}-{number:03d}"


def check_run_id(run_id: str) -> None:
    folder, _, last = run_id.rstrip("/").rpartition("/")
    if folder and is_name(last):
        raise Refused(
            f"{run_id!r} cannot be a run id, as it is a path. The run in that folder has the id "
            f"{last!r}, and the storage {folder!r}."
        )
    check_name(run_id, "run id")


def check_name(name: str, what: str) -> None:
    if not is_name(name):
        raise Refused(
            f"{name!r} cannot be a {what}: start with a letter or digit, use at most "
            f"{MAX_ID_BYTES} bytes, and leave out / \\ @ .. and control characters."
        )


def is_name(name: str) -> bool:
    return (
        name[:1].isalnum()
        and name.isprintable()
        and not re.search(r"[/\\@]|\.\.", name)
        and len(name.encode()) <= MAX_ID_BYTES
    )


def numbered(number: int) -> str:
    """Return a file name that sorts in the order of its number."""
    return f"{number:010d}.json"


def numbers(names: list[str]) -> list[int]:
    """Return the numbers of the names that `numbered` made, and ignore other names."""
    return [int(name[:10]) for name in names if re.fullmatch(r"[0-9]{10}\.json", name)]


def record(index: int) -> str:
    return f"{LOG}/{numbered(index)}"


def lease(term: int) -> str:
    return f"lease/{term}"


def cancel(term: int) -> str:
    return f"cancel/{term}"


def stacks_request(term: int) -> str:
    return f"stacks/{term}.request"


def stacks_answer(term: int) -> str:
    return f"stacks/{term}.answer"


def checkpoint_folder(term: int, attempt: int, step: int, serial: int) -> str:
    return f"{CHECKPOINTS}/term{term}-attempt{attempt}-step{step}-{serial}"


def term_of(path: str) -> int | None:
    """Return the term that wrote this path, or None if it is not in a checkpoint's folder."""
    match = re.match(rf"{CHECKPOINTS}/term([0-9]+)-attempt", path)
    return int(match[1]) if match else None


def segment(folder: str, term: int, number: int) -> str:
    return f"{folder}/{term:010d}-{number:08d}.jsonl"
