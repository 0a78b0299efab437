"""A Ray Tune `Trainable`, made into an entry point by its last line.

relight run tune_trainable.yaml
"""

from typing import Any

from ray import tune
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import relight


class Digits(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        pixels, labels = load_digits(return_X_y=True)
        self.splits = train_test_split(pixels / 16, labels, random_state=0)
        self.model = MLPClassifier(learning_rate_init=config["lr"], random_state=0)

    def step(self) -> dict[str, Any]:
        inputs, test_inputs, targets, test_targets = self.splits
        self.model.partial_fit(inputs, targets, classes=range(10))
        accuracy = self.model.score(test_inputs, test_targets)
        return {"accuracy": accuracy, "done": self.iteration + 1 >= self.config["epochs"]}

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any]:
        return {"model": self.model}

    def load_checkpoint(self, checkpoint: Any) -> None:
        self.model = checkpoint["model"]


train = relight.durable(Digits)
