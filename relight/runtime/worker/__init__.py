"""What runs on a node for one rank, across attempts. It needs no Ray or Prefect.

The `worker` carries out the controller's commands, and puts its news in the `outbox`. It has the
`fork_server` fork each trainer under a `reaper`, and keeps handles on those in `forks`.
`preloading` says what a fork server may import ahead of them. The `trainer_handle` answers the
trainer's calls: with `trainer_status`, `checkpoints` and `log_capture`.
`notices` and `clouds` watch for evictions, and `output_sync` stores the outputs.
"""
