"""A hyperparameter sweep, which is a run whose log lists trials in place of attempts.

`trials` is the sweep's loop. It asks `search` which parameters to try and which trials to prune,
and `outcomes` what the end of a trial means. Each trial is an ordinary run, which a `runner` starts
on a thread of its own.
"""
