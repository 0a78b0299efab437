"""Trains a scikit-learn model without torch, starting from the promoted model that it must beat.

relight run sklearn_digits.yaml
relight serve sklearn_digits.yaml --cron "0 3 * * *"
"""

from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

import relight

LEARNED = ("coef_", "intercept_", "classes_", "t_")


class Model(SGDClassifier):  # type: ignore[misc]
    """A classifier with the two methods that `State` needs to save and restore it."""

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LEARNED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)


def train(config: dict[str, Any]) -> None:
    pixels, labels = load_digits(return_X_y=True)
    inputs, test_inputs, targets, test_targets = train_test_split(
        pixels / 16, labels, random_state=0
    )
    model = Model(loss="log_loss", alpha=config["alpha"], random_state=0)
    scores = {}
    if baseline := relight.baseline():
        model.load_state_dict(relight.State.read(baseline, "model"))
        # The baseline is scored again, so that promotion compares both models on the same data.
        scores["baseline_accuracy"] = model.score(test_inputs, test_targets)

    sampler = relight.Sampler(len(inputs), config["batch"])
    state = relight.State(model=model)
    for step in state.steps(config["steps"]):
        batch = sampler.indices(step)
        model.partial_fit(inputs[batch], targets[batch], classes=np.arange(10))
        if step % config["score_every"] == 0 or step == config["steps"]:
            scores["accuracy"] = model.score(test_inputs, test_targets)
            relight.report(scores, step=step)
            state.save(scores)
