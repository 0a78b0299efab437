"""All that must outlast a process, kept through fsspec. It needs neither Ray nor Prefect.

`store` is a folder in storage whose calls are retried and bounded, on one of the `backends`.
`paths` names what lies in it, and `transfer` moves large files to and from it.

A run's state is its log, which `runlog` writes and reads. Beside the log lie its `checkpoints`, its
`code`, the trainers' `outputs`, and its `journal` of their lines and reports, which `metrics` reads
as curves. Promoted `models` outlive their runs, and `projects` says whose each is. A reader's
`holds` keep a live run from deleting what it is downloading.

`managing` is what users do with stored runs, and `export` downloads files into a user's folder.
`threads` runs calls in parallel, and `best_effort` logs the failure of an optional step.
"""
