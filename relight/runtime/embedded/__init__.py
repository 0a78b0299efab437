"""The `ray_head` and the `prefect_server` that a run starts for itself when it is given none.

Each is a `service`: a process that dies, with all of its descendants, when its starter does.
`sign_in` and `sqlite_retries` are middleware that relight adds to the Prefect server. In a Slurm
`allocation`, `slurm_ray` starts such a head and, through srun, a raylet on every node.
`ray_internals` holds the uses of Ray Core's private parts, also for `cluster` and `datasets`.
"""
