"""The job: its fields, how it is read, and whether it can start.

`model` defines `Job` and the functions that build one. A job consists of the `sections` and an
optional `sweep`, whose value types are in `fields`. `best` has the rule that ranks checkpoints,
models and trials. `form` shortens the job's form in Prefect's UI.

`reading` turns a job file and `--set` overrides into fields. `reference` parses the fields that
name code, `requirements` reads the `pip` field, and `devices` counts this machine's GPUs and cores
for `workers.per_node`. `check` finds what would stop a valid job from starting here, and `project`
tells apart two projects whose jobs have the same name.

`withholding` takes the secrets out of a job before it is recorded, and puts them back to run it. It
relies on `credentials` to tell a secret from any other setting.
"""
