"""Holds workers in Ray. The controller sees only `ray_cluster`, and `evaluate` the `evaluator`.

Both get their workers from `group`. Each worker is an `actor`, started with the job's `packages` in
one of the run's `reservations`. Every call goes through the `connection` to `ray_calls`, in a
process of its own. `nodes` watches the cluster and its notices, which `drain` posts. `datasets`
starts the job's Ray Data pipelines, and `doctor` checks a cluster before a run.
`private_requirements` keeps a password in the job's packages from Ray.
"""
