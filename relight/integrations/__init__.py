"""Adapters that run existing training code under relight. Each is imported only when it is used.

These run in a trainer. `lightning` and `transformers` make those libraries' Trainers resume
exactly, on the engine in `relight.training`. `ray_train` implements Ray Train's calls, and
`imports` installs it when the user's code imports Ray Train. `script` restores the checkpoint
folder of a script that manages its own.

These run in the controller. `tensorboard`, `mlflow` and `wandb` are callbacks that send metrics to
an experiment tracker, and `curves` selects those metrics.
"""
