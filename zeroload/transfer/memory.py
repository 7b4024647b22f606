"""Torch tensors that the user already has, as stored tensors."""

from __future__ import annotations

from typing import Any

import numpy
import torch

from zeroload.core import dtypes
from zeroload.core.catalog import StoredTensor
from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Run
from zeroload.transfer.buffers import flat_values


class MemoryTensor(StoredTensor):
    """A tensor on any device, with any strides. It is never copied whole."""

    reads_ahead = False

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tuple(tensor.shape), dtypes.from_torch(tensor.dtype))
        self.tensor = tensor.detach()

    def read(self, offset: int, into: memoryview) -> None:
        if len(into):
            values = flat_values(self.tensor, Run(offset, len(into) // self.tensor.element_size()))
            into[:] = values.view(torch.uint8).cpu().numpy().data


def as_stored(value: object) -> StoredTensor | None:
    """Wrap a tensor or an array; anything else gives None."""
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(numpy.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
    if not isinstance(value, torch.Tensor):
        return None
    if problem := why_not_dense(value):
        raise UnsupportedError(f"it {problem}")
    return MemoryTensor(value)


def as_tensor(stored: StoredTensor) -> torch.Tensor:
    """Read the whole of a stored tensor into a new CPU tensor."""
    data = torch.empty(stored.nbytes, dtype=torch.uint8, device="cpu")
    dtype = dtypes.to_torch(stored.dtype)
    if not stored.nbytes:
        return data.new_empty(stored.shape, dtype=dtype)
    stored.read(0, data.numpy().data)
    return data.view(dtype).view(stored.shape)


def is_dtensor(tensor: object) -> bool:
    """Without the import, which takes a second."""
    return type(tensor).__name__ == "DTensor"


def local(tensor: Any) -> torch.Tensor:
    """What this rank has of a DTensor, always as the same object. Any other tensor is its own."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def why_not_dense(tensor: torch.Tensor) -> str | None:
    """Why a tensor's memory is not simply its elements, or None if it is."""
    if tensor.is_meta:
        return "is on the meta device and has no data"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested"
    if dtypes.from_torch(tensor.dtype) not in dtypes.ITEMSIZE:
        return f"has the quantized type {tensor.dtype}"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, which keeps its data elsewhere"
    return None


def same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equality of two tensors of one type, where NaN equals NaN."""
    if a.shape != b.shape:
        return False
    if not a.numel() or torch.equal(*(t.reshape(-1).contiguous().view(torch.uint8) for t in (a, b))):
        return True
    if dtypes.from_torch(a.dtype) in dtypes.FLOAT8:
        a, b = a.float(), b.float()
    elif dtypes.from_torch(a.dtype) not in dtypes.FLOATS | {"complex64", "complex128"}:
        return False
    return bool(((a == b) | (a.isnan() & b.isnan())).all())
