"""Do: the Prefect tasks, which drive the machinery in `relight.runtime`.

`claim`, `attempt`, `evaluate`, `promote` and `finish` hold the tasks of a run, in that order.
`recovery` holds those that close and resume a run whose owner has died. A run's `host` is what it
gets from whoever started it. `sweep` is the loop that starts runs as trials, and `prefect_ui` is
what Prefect shows of a run.
"""
