entrypoint: lightning_digits.py:train
workers: 2
config: {lr: 3e-3, epochs: 30}
checkpoint:
  best: {metric: val_accuracy, mode: max}
