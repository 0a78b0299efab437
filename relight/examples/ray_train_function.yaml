# This file replaces TorchTrainer, ScalingConfig and RunConfig.
entrypoint: ray_train_function.py:train
workers: 2
config: {lr: 0.1, epochs: 30}
checkpoint:
  keep: 2
  best: {metric: loss, mode: min}
