"""The `ray_head` and the `prefect_server` that a run starts for itself when it is given none.

Each is a `service`: a process that dies, with its whole family, when the one that started it does.
The Prefect server has two additions of ours, `sign_in` and `sqlite_retries`.
In a Slurm `allocation`, `slurm_ray` starts such a head and, through srun, a raylet on every node.
`ray_internals` holds the uses of Ray's private parts, for this package and for `cluster`.
"""
