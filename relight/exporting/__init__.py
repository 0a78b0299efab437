"""`relight export`: writes a checkpoint's model in a format that needs no relight to load.

`command` finds the checkpoint and fills the destination. `from_state` and `from_libraries` read its
files as `objects`, whose tensors are loaded only on demand, and `writers` stream those out.
"""
