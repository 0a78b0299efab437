"""What runs on a node for one rank, across attempts. It needs no Ray or Prefect.

`worker` carries out the controller's commands, and puts its news in the `outbox`. It has the
`fork_server` fork each trainer under a `reaper`. `forks` has the worker's handles on those
processes, and `preloading` decides which libraries a fork server may import ahead of a trainer.

`trainer_handle` answers one trainer's calls. It tracks the trainer's progress in `trainer_status`,
reads its output with `log_capture`, and hands its saves and restores to `checkpoints`. `notices`
and `clouds` watch for evictions, and `output_sync` stores the files that trainers write.
"""
