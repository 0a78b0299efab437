"""Do: the Prefect tasks, and all that they drive.

`claim`, `attempt`, `evaluate`, `promote`, `finish` and `recovery` are the tasks, and a `sweep`
starts runs as its trials. A run's `host` is what it gets from whoever started it.

The other packages follow a run's processes: the `controller` directs `checkpointing` and, through
the `cluster`, a `worker` for each rank, which starts a `trainer`. They talk in the `protocol`.
`files` moves the working folder, `prefect_ui` is what Prefect shows, and `embedded` holds the
servers that a run starts for itself. `doctor` checks a cluster before a run.
"""
