"""The machinery that runs a job. The Prefect tasks drive it, and it does not depend on them.

The packages follow a run's processes. The `controller` directs the run from the flow's process.
Through the `cluster` it holds a `worker` for each rank, and each worker starts a `trainer`, which
runs the user's code. These three exchange the messages in `protocol`.

`datasets` brings the rows of Ray Data pipelines to the ranks, and `files` takes the working folder
to the nodes and back. `embedded` has the Ray and Prefect servers that a run starts for itself.
"""
