"""What `State` checks, so that a wrong result is never a silent one.

`exactness` and `omissions` warn where a resume will not be exact. Before a save, `divergence`
refuses weights that are not finite, and `replicas` those that differ between DDP's ranks.
`loadable` reads an attempt's first save back. `differences` compares two checkpoints for
`relight check`.
"""
