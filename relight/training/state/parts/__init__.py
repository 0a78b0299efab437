"""How each kind of object that `State` is given is saved and restored.

`part` is the interface, and serves any object with a state dict. `factory` picks a subclass:
`modules`, `optimizers` and `tensors` for torch's objects, `gradients` for those that a loop carries
between steps, and `streams` for loaders and datasets that resume in mid-epoch.

`adapters` gives generators and tensors a state dict, `wrappers` sees through DDP and
`torch.compile`, and `modes` tracks `eval()` and freezing.
"""
