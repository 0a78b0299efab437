"""What happened to a job, as plain data. This package needs no Ray, Prefect or storage.

`model` has `Run`, which lists each `attempt`. `history` builds a run by replaying the `records` of
its log, and all of these are made of the types in `data`. `metrics` gives each metric its one name.
`timing` works out where a run's time went, and `restarts` says whether a script may start again.
`events` are what callbacks and the terminal get while a run goes on, and `trend` sums them up.
"""
