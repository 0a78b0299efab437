# These callbacks plot the metrics of any job. MLflow reads MLFLOW_TRACKING_URI.
entrypoint: sklearn_digits.py:train
name: tracked-digits
backend: none
config: {alpha: 1e-4, batch: 64, steps: 500, score_every: 10}
callbacks:
  - relight.integrations.tensorboard:callback
  - relight.integrations.mlflow:callback
