"""Streams a model's weights into a save, in the safetensors format.

The safetensors library writes only to a path, or to bytes that it copies twice. This module
produces the same bytes, and copies each tensor once.
"""

import json
import struct
from typing import Any

import torch

from relight.training.session import Writer

DTYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
"""The dtypes in the order of safetensors: widest first, so that tensors align without padding."""
ALIGNMENT_BYTES = 8


def can_stream(model: torch.nn.Module) -> bool:
    return all(
        type(value) is torch.Tensor and value.dtype in DTYPES and not value.is_meta
        for value in model.state_dict().values()
    )


def writer(model: torch.nn.Module) -> Writer:
    order = list(DTYPES).index
    tensors = sorted(_untied(model).items(), key=lambda item: (order(item[1].dtype), item[0]))
    index: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in tensors:
        start, end = end, end + tensor.nbytes
        dtype = DTYPES[tensor.dtype]
        index[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(index, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % ALIGNMENT_BYTES)

    def write(stream: Any) -> None:
        stream.write(struct.pack("<Q", len(header)) + header)
        for _, tensor in tensors:
            stream.write(raw(tensor))

    return write


def raw(tensor: torch.Tensor) -> memoryview:
    """Return the tensor's bytes, without a copy if it is contiguous and on the CPU."""
    if tensor.is_cuda:  # torch caches pinned memory, and a copy into it is faster
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    flat = tensor.detach().contiguous().cpu().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def _untied(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the state dict, without the weights that `from_pretrained` ties to others."""
    state = model.state_dict()
    for key, source in getattr(model, "all_tied_weights_keys", {}).items():
        if key in state and source in state and state[key].is_set_to(state[source]):
            del state[key]
    return state
