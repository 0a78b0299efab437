entrypoint: finetune_gpt2.py:finetune
workers: 1
resources: {CPU: 2}   # or {CPU: 2, GPU: 1}
config:
  text: null          # the absolute path of a text file
  model: distilbert/distilgpt2
  block: 128          # tokens in a sample
  batch: 4            # samples for each worker
  lr: 5e-5
  steps: 200
  eval_steps: 50
checkpoint:
  keep: 1
  best: {metric: eval_loss, mode: min}
