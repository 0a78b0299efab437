"""The Prefect tasks, which the flows call and which drive the machinery in `relight.runtime`.

`claim`, `attempt`, `evaluate`, `promote` and `finish` hold the tasks of a run, in that order.
`recovery` holds the tasks that close and resume a run whose controller has died. A `host` supplies
a run's code, workers and cancel flag. `sweep` is the loop that starts runs as trials, and
`prefect_ui` is what Prefect shows of a run.
"""
