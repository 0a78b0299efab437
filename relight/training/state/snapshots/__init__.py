"""Copies the objects of a `State` into the worker's memory, for a save, a snapshot or a rescue.

`saver` copies them at a step boundary, and `overlap` lets that copy run during the next step. After
a failure, `rescue` saves them as each rank recorded them at its last finished step. An overlapped
copy and a rescue both read tensors that training could change, and `watch` proves that it has not.
"""
