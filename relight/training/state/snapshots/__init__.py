"""Copies the objects of a `State` into the worker's memory, for a save, a snapshot or a rescue.

`saver` copies them at a step boundary, and `overlap` lets that copy run during the next step.
`records` keeps each rank's small state at every boundary, from which `rescue` makes a save after a
failure. An overlapped copy and a rescue both read tensors that training could change, and `watch`
proves that it has not. `writers` hand the tensors to the buffer, with their hashes.
"""
