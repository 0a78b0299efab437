"""Retraining on a folder of data that grows, with scikit-learn and no torch.

    python -m relight.examples.growing /tmp/relight-growing     # one more batch of digits arrives
    relight run relight/examples/growing.yaml --retrain         # or `relight serve ... --cron ...`

Each run starts from the promoted model, and replaces it only by doing better on today's data.
"""

import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

import relight

BATCH_ROWS = 150


def train(config: dict[str, Any]) -> None:
    rows = read_rows(Path(config["data"]))
    # A row stays in its split as the folder grows, so no model has trained on the test rows.
    held_out = np.arange(len(rows)) % 5 == 0
    images, labels = rows[~held_out, :-1], rows[~held_out, -1]
    test = rows[held_out, :-1], rows[held_out, -1]

    baseline, checkpoint = relight.baseline(), relight.restore()
    to_beat = {"baseline_accuracy": load(baseline).score(*test)} if baseline else {}
    start = checkpoint or baseline
    model = load(start) if start else SGDClassifier(loss="log_loss", alpha=1e-3, random_state=0)

    epochs = config.get("epochs", 20)
    for epoch in range((checkpoint.step if checkpoint else 0) + 1, epochs + 1):
        model.partial_fit(images, labels, classes=np.arange(10.0))
        metrics = {"accuracy": model.score(*test), **to_beat, "rows": len(rows)}
        relight.report(metrics, step=epoch)
        if relight.should_save(epoch) or epoch == epochs:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "model.pickle").write_bytes(pickle.dumps(model))
                relight.save(folder, step=epoch, metrics=metrics)


def load(checkpoint: relight.Checkpoint) -> Any:
    return pickle.loads((checkpoint.path / "model.pickle").read_bytes())


def read_rows(folder: Path) -> NDArray[np.float64]:
    """Return all the rows in the folder. Each has 64 pixels, followed by the digit."""
    if not (files := sorted(folder.glob("*.csv"))):
        raise FileNotFoundError(f"No data yet: run `python -m relight.examples.growing {folder}`.")
    return np.concatenate([np.loadtxt(file, delimiter=",", ndmin=2) for file in files])


def add_batch(folder: Path) -> None:
    """Write one more file of rows, as a system that collects data would."""
    folder.mkdir(parents=True, exist_ok=True)
    number = len(list(folder.glob("*.csv")))
    digits = load_digits()
    rows = np.column_stack([digits.data / 16, digits.target])[number * BATCH_ROWS :][:BATCH_ROWS]
    if len(rows):
        draft = folder / f"batch-{number:03}.part"  # a run must never read half a file
        np.savetxt(draft, rows, delimiter=",", fmt="%g")
        draft.rename(draft.with_suffix(".csv"))
    print(f"Added {len(rows)} rows to {folder}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m relight.examples.growing FOLDER")
    add_batch(Path(sys.argv[1]))
