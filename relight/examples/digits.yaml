# relight run relight/examples/digits.yaml
entrypoint: digits.py:train
workers: 2
config:
  steps: 1000
  lr: 3e-3
checkpoint:
  best: {metric: accuracy, mode: max}
