"""Feeds a training loop in such a way that a resume goes on with the same samples.

`sampler` holds `relight.Sampler`, which makes each rank's batch a pure function of the step.
`permutation` shuffles an epoch without holding its order in memory, and `loader` builds a
`DataLoader` on top of the sampler.

`passes` and `loader_passes` serve `State.batches`. They resume a pass over the program's own
`DataLoader`, or over any other iterable.
"""
