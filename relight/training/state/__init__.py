"""`relight.State`, which saves and restores a training loop's objects so that a resume is exact.

`state` holds the class, and `loops` its loops. At each step's end, `progress` takes `snapshots` of
the `parts`, which wrap the objects and the loop's `variables`, and runs the `checks`. `manifest`
decides which rank writes what from the ranks' `fingerprints`, and `formats` and `shards` make the
files. `position` and `place` say where in the program and in the data a checkpoint was taken, and
`resume` and `reader` bring a resumed program back there.

`stored` opens a checkpoint of another run, and `trees` walks state dicts.
"""
