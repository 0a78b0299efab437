entrypoint: finetune_lora.py:finetune
workers: 1
resources: {CPU: 2}   # or {CPU: 2, GPU: 1}
config:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  batch: 2            # samples for each worker
  lr: 1e-3
  steps: 20
  eval_steps: 10
checkpoint:
  keep: 1
  best: {metric: eval_loss, mode: min}
