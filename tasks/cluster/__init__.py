"""All that knows Ray. The controller sees only `ray_cluster`, and `evaluate` the `evaluator`.

Each call goes through the `connection` to `ray_calls`, in a process of its own. A `worker_pool`
holds that and a `worker_group`, which has a `worker_handle` on each `actor`, started with the job's
`packages`. `nodes` watches the cluster and its notices, which `drain` posts. The `scaler` sizes the
group: it plans by `placement`, holds `reservations`, and keeps `spares`. `data` serves the job's
Ray Data pipelines, and `ray_internals` holds the uses of Ray's private parts.
"""
