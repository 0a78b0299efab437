"""Feeds a training loop in such a way that a resume goes on with the same samples.

`sampler` holds `relight.Sampler`, which makes each rank's batch a pure function of the step.
`permutation` shuffles an epoch without holding its order in memory, and `loader` builds a
`DataLoader` on top of the sampler.

`reader` keeps the place in the program's own `DataLoader`, or in any other iterable, for
`State.batches` and for the frameworks. It skips batches through `indices`, has `workers` make the
random numbers of loader workers repeatable, and asks `stateful` whether a loader's own state is
enough to resume from.
"""
