"""A run's log of numbered records, and the lease that gives the log a single writer.

The writer is the run's owner: its controller, or briefly a process that submits, ends or deletes
the run. An owner's term is the log index of its claim, so a later owner has a higher term.

`lease` claims a run once any earlier owner has ended it or gone silent. The claim returns a `log`
to append to, and `heartbeat` renews the lease. Any process can rebuild the run with `reader`.
Records are `checksummed` JSON files. `retraining_lock` lets one run at a time retrain a model.
"""
