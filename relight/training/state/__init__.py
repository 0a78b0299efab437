"""`relight.State`, which saves and restores a training loop's objects so that a resume is exact.

`state` holds the class and its loop. It wraps each object in one of the `parts`, takes `snapshots`
of those, and runs the `checks`. `manifest` decides which rank writes what from the ranks'
`fingerprints`, and `formats` and `shards` make the files. `checksums` proves a load. After a
restore, `replay` follows the program back to the place of the checkpoint.

`stored` opens a checkpoint of another run, and `trees` walks state dicts.
"""
