entrypoint: tune_trainable.py:train
backend: none
config: {lr: 1e-3, epochs: 100}
checkpoint: {every_steps: 10}
