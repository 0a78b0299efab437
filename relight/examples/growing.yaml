# relight serve relight/examples/growing.yaml --cron "*/2 * * * *"
entrypoint: growing.py:train
backend: none
config:
  data: /tmp/relight-growing  # fill it with: python -m relight.examples.growing /tmp/relight-growing
  epochs: 20
promote: {metric: accuracy, mode: max}
failure:
  fatal: [FileNotFoundError]
