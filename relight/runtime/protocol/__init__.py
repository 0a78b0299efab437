"""All that passes between the controller, a worker and its trainer.

`messages` and the `environment` go between the controller and a worker. `trainer_messages` go
between a worker and its trainer, over a `channel`, and a save's bytes through shared `buffers`.
`secrets` finds those that a recorded job lacks, before it is sent to the workers.
"""
