"""Holds a run's workers in Ray.

The controller uses `ray_cluster`, and the `evaluate` task uses `evaluator`. Both get their workers
from `group`. Each worker is an `actor`, started with the job's `packages` in one of the run's
`reservations`, and `priority` undoes the niceness that Ray gives it. Every call to Ray goes through
the `connection` to `ray_calls`, which runs in a process of its own.

`nodes` watches the cluster's nodes and notices, and `drain` posts a notice. `datasets` starts the
job's Ray Data pipelines, and `doctor` checks a cluster before a run. `private_requirements` keeps a
password in the job's requirements out of Ray's records.
"""
