"""The job: its fields, how it is read, and whether it can start.

`model` has `Job` and the functions that make one. It is built of `sections` and a `sweep`, whose
values have the types in `fields`. `best` is the rule by which it ranks checkpoints, models and
trials. `reading` turns a file and `--set` into fields. A `reference` is how a field names code,
`requirements` reads `pip`, and `devices` counts this machine's GPUs and cores for
`workers.per_node`. `form` is what Prefect shows of it. `check` then finds what would stop a valid
job from starting here. `withholding` takes its secrets out for the record, and puts them back.
`credentials` tells those secrets from other settings.
"""
