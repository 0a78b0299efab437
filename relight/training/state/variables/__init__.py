"""Keeps the variables that a training loop changes, such as a running sum or the best score.

`scopes` finds the variables: a function's locals and globals, and the attributes of the objects and
modules that those hold. A `variable` follows one of them from step to step, and `values` tells what
kind of thing it holds. The `tracker` looks at all of them after each step and collects those that
have changed. `parts` hands that collection to a save, and `restoring` puts it back.
"""
