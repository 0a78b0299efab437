# relight sweep relight/examples/digits_sweep.yaml --retrain
entrypoint: digits.py:train
config:
  steps: 1000
checkpoint:
  best: {metric: accuracy, mode: max}
sweep:
  metric: accuracy
  mode: max
  trials: 12
  parallel: 2
  prune: asha
  space:
    config.lr: {loguniform: [1e-4, 1e-1]}
