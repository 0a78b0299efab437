entrypoint: sklearn_digits.py:train
backend: none
config: {alpha: 1e-4, batch: 64, steps: 500, score_every: 50}
checkpoint:
  best: {metric: accuracy, mode: max}
promote: {metric: accuracy, mode: max}
