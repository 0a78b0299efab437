"""Adapters for code that people already have. Each is imported only when used.

In a trainer, `lightning` and `transformers` make those libraries' Trainers resume exactly, and
check their `numbers`. `ray_train` answers Ray Train's calls, once `imports` sees the user's code
import it. `script` gives a script that keeps its own checkpoint folder the newest one.

In the controller, `tensorboard`, `mlflow` and `wandb` are callbacks that plot the `curves`.
"""
