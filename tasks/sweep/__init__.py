"""A sweep, which is a run whose log lists trials in place of attempts.

`trials` is its one loop. It asks `search` for parameters and verdicts, and `outcomes` what the end
of a trial means. Each trial is an ordinary run, which a `runner` starts on a thread of its own.
"""
