"""The workers that a run holds, and how many it gets on which nodes.

A `worker_pool` holds a connection to Ray and a `worker_group`, which has a `worker_handle` for each
worker. The `scaler` sizes the group. It plans with `placement`, and keeps the `spares`.
"""
