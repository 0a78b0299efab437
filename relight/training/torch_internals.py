"""Every use that relight makes of a private part of torch, torchdata or `datasets`.

Each has a contract test in `tests/training/test_torch_internals.py`: run those before raising the
upper bound on torch. Importing this file imports none of the three.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

COMPILED = "_orig_mod"
"""The attribute in which a compiled module holds the original. It shows in state dict keys."""


def is_constructed(module: Any) -> bool:
    """Whether `Module.__init__` has run, without which the module's methods raise."""
    return hasattr(module, "_modules")


def has_step_hooks(optimizer: Any) -> bool:
    """Whether `register_step_post_hook` works. It may not on a wrapper of another optimizer."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    """The schedulers that a `SequentialLR` or `ChainedScheduler` holds. Other objects have none."""
    return getattr(scheduler, "_schedulers", ())


def has_scaled(scaler: Any) -> bool:
    """Whether a `GradScaler` has scaled a loss yet."""
    return getattr(scaler, "_scale", None) is not None


def rebuild_buckets(ddp: Any, backward: Callable[[], object]) -> None:
    """Have DDP lay out its gradient buckets for good, in the order that `backward` fills them."""
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    backward()
    ddp.reducer._rebuild_buckets()


def local_chunk(dtensor: Any) -> Any:
    """The offsets and sizes of this rank's piece of a `DTensor`."""
    (chunk,) = dtensor.__create_chunk_list__()
    return chunk


def fast_saving() -> AbstractContextManager[None]:
    """Within this, `torch.save` computes no CRC and copies from a GPU through pinned memory."""
    from torch.utils.serialization import config

    options = {"save.compute_crc32": False, "save.use_pinned_memory_for_d2h": True}
    return config.patch(options)  # type: ignore[attr-defined, no-any-return]


def load_in_place(stream: Any, data: memoryview, place: Callable[[Any, str], Any]) -> Any:
    """`torch.load(mmap=True, weights_only=True)` of a file that is mapped already and has no path.

    The stream reads the same bytes as `data`.
    """
    import torch
    from torch import _weights_only_unpickler, serialization

    whole = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
    with serialization._open_zipfile_reader(stream) as archive:
        return serialization._load(
            archive, place, _weights_only_unpickler, overall_storage=whole, encoding="utf-8"
        )


def when_cuda_starts(action: Callable[[], object]) -> None:
    """Call `action` at the process's first use of CUDA, or now if that is past."""
    import torch

    torch.cuda._lazy_call(action)


def collectives_begun() -> dict[str, int]:
    """For each process group and kind of device, the number that the flight recorder has given
    this rank's last collective. A key means the same on every rank.
    """
    import torch.distributed.distributed_c10d as c10d

    backends = (
        (f"{name} on {device.type}", group._get_backend(device))
        for group, name in list(c10d._world.pg_names.items())
        for device in group._device_types
    )
    return {
        key: backend._get_sequence_number_for_group()  # type: ignore[attr-defined]
        for key, backend in backends
        if backend.name() in ("gloo", "nccl")
    }


# The iterator of a DataLoader, which has no public attributes.


class LoaderPass(NamedTuple):
    """What a `DataLoader`'s iterator reads, and how far it has come."""

    dataset: Any
    sampler: Any
    workers: int
    batches_yielded: int


def loader_iterator_class() -> type:
    """The base class of what `iter(DataLoader(...))` returns."""
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    return _BaseDataLoaderIter


def loader_pass(iterator: Any) -> LoaderPass:
    sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
    return LoaderPass(iterator._dataset, sampler, iterator._num_workers, iterator._num_yielded)


def batches_yielded(iterator: Any) -> int | None:
    """How many batches the iterator has given. None for other objects, or a half-built one."""
    return getattr(iterator, "_num_yielded", None)


# torchdata's StatefulDataLoader


def current_iterator(loader: Any) -> Any:
    """The iterator whose place the loader's `state_dict()` gives. None after `load_state_dict`.

    Of a plain `DataLoader`, this is the one that keeps its persistent workers alive, if any.
    """
    return loader._iterator


def reattach_iterator(loader: Any, iterator: Any) -> None:
    """Make this the current iterator again, and undo `load_state_dict` and `around_next_iter`."""
    loader._iterator, loader.next_iter_state = iterator, None
    del loader._get_iterator


def around_next_iter(loader: Any, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Have the loader build its next iterator, and only that one, within `context()`."""

    def get_iterator() -> Any:
        del loader._get_iterator
        with context():
            return loader._get_iterator()

    loader._get_iterator = get_iterator


# Hugging Face's IterableDataset


def shuffle_buffers(dataset: Any) -> Iterator[int]:
    """The buffer size of each stage in the dataset's pipeline: 1 for a stage with no buffer."""
    stages = [dataset._ex_iterable]
    while stages:
        if (stage := stages.pop()) is not None:
            yield getattr(stage, "buffer_size", 1)
            stages += getattr(stage, "ex_iterables", None) or [getattr(stage, "ex_iterable", None)]


def loaded_state(dataset: Any) -> Any:
    """The very object that `load_state_dict` was given, from which a pass starts, or None."""
    return dataset._starting_state_dict


def forget_loaded_state(dataset: Any) -> None:
    """Have the next pass start from the first row."""
    dataset._starting_state_dict = None


def set_reported_state(dataset: Any, state: dict[str, Any]) -> None:
    """Set what `state_dict()` returns until a pass gives its first row."""
    dataset._state_dict = state


def version(tensor: Any) -> int:
    """Counts a tensor's changes in place, but not those through `.data` or by fused kernels."""
    count: int = tensor._version
    return count


def may_skip_all_reduce(ddp: Any) -> bool:
    """Whether DDP's last forward pass was under `no_sync`, or a hook for local SGD is in charge."""
    hooks = (getattr(hook, "__name__", "") for hook, _ in ddp._comm_hooks)
    is_unsynchronised = not ddp.require_forward_param_sync and any(
        parameter.grad is not None for parameter in ddp.parameters()
    )
    return is_unsynchronised or "post_localSGD_hook" in hooks
