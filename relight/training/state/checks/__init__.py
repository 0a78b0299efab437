"""What `State` checks, so that a wrong result is never a silent one.

`exactness` and `iterators` name the reasons why a resume is not exact, and `changes` finds the
objects that the program has changed since they were loaded. Before a save, `divergence` refuses
weights that are not finite, `replicas` those that differ between DDP's ranks, and `loadable` a
state that could not be read again. `differences` compares two checkpoints for `relight check`.
"""
