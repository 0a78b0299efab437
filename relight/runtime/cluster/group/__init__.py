"""The workers that a run holds, and how many it gets on which nodes.

A `worker_pool` holds a connection to Ray and a `worker_group`, which has a `worker_handle` on each
worker. The `scaler` sizes the group: it plans by `placement`, and keeps `spares`.
"""
