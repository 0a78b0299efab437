"""How the objects get into the worker's memory.

The `saver` takes them at a step boundary, and `overlap` lets the copy run beside the next step.
After a failure, `rescue` takes them as each rank has recorded them at its last finished step.
Both copy tensors that training could change meanwhile, and `watch` proves that it has not.
"""
