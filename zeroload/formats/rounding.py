"""Weights and the masters that round to them. The weights are the truth: a master only adds the bits below them.

Whether one tensor is a copy of another is judged by samples, without NumPy. That is imported only when all the values
are looked at, and torch only for float8.
"""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, Any

from zeroload.core import dtypes
from zeroload.core.catalog import StoredTensor
from zeroload.core.errors import CheckpointError
from zeroload.core.runs import Run

# The passes over a block stay in the CPU's cache.
_BLOCK_ELEMENTS = 1 << 16
if TYPE_CHECKING:
    from numpy.typing import NDArray
DTYPES = frozenset({"float16", "bfloat16", "float32"})
# Weights that a step has moved differ in far more than one element of so many.
_SAMPLE_ELEMENTS = 64
_SAMPLES = 3
# For `are_alike`, whose callers make two tensors one.
_WINDOW_ELEMENTS = 4096
_WINDOWS = 32
# Far above what rounding errors add up to, and far below the distance between unrelated tensors, which is about 1.4.
_DRIFT = 0.05
_FLOAT16_OVERFLOW = 65520.0


class Refined(StoredTensor):
    """Each element is the master's where that rounds to the weight, and else the weight's."""

    def __init__(self, weight: StoredTensor, master: StoredTensor, objection: str | None = None) -> None:
        """With an `objection`, an element that differs raises it."""
        super().__init__(weight.shape, "float64" if master.dtype == "float64" else "float32")
        self.weight, self.master, self._objection = weight, master, objection

    @property
    def reads_ahead(self) -> bool:
        return self.weight.reads_ahead and self.master.reads_ahead

    def components(self) -> tuple[StoredTensor, ...]:
        return (*self.weight.components(), *self.master.components())

    def read(self, offset: int, into: memoryview) -> None:
        import numpy

        values = numpy.frombuffer(into, self.dtype)
        if self.master.dtype == self.dtype:
            self.master.read(offset, into)
        else:
            values[:] = values_of(self.master.bytes_of(offset, len(values)), self.master.dtype)
        dtype, itemsize = self.weight.dtype, dtypes.ITEMSIZE[self.weight.dtype]
        data = memoryview(self.weight.bytes_of(offset, len(values)))
        for block in Run(0, len(values)).chunks(_BLOCK_ELEMENTS):
            masters = values[block.offset : block.stop]
            weights = values_of(data[block.offset * itemsize : block.stop * itemsize], dtype)
            assert weights is not None
            stale = (rounded(masters, dtype) != weights) | numpy.isnan(masters)
            if stale.any():
                if self._objection and not numpy.isnan(weights[stale]).all():
                    raise CheckpointError(self._objection)
                numpy.copyto(masters, weights, where=stale)


class MaybeHooked(Refined):
    """Its weight may be what a state-dict hook made of the parameter. A model with such a hook takes the master."""


def refined(weight: StoredTensor, master: StoredTensor, may_be_hooked: bool = False) -> StoredTensor:
    """The weight alone, if the master has nothing to add: another tool may have cast or resized it."""
    if weight.shape != master.shape or not {weight.dtype, master.dtype} <= dtypes.FLOATS:
        return weight
    if may_be_hooked:
        return MaybeHooked(weight, master)
    return Refined(weight, master) if dtypes.rounds(master.dtype, weight.dtype) else weight


def values_of(data: bytearray | memoryview, dtype: str) -> NDArray[Any] | None:
    """None for types that are only bits."""
    import numpy

    if dtype == "bfloat16":
        return numpy.left_shift(numpy.frombuffer(data, "u2"), 16, dtype="u4").view("f4")
    if dtype == "complex32":
        return numpy.frombuffer(data, "f2").astype("f4").view("c8")
    if dtype in dtypes.FLOAT8:
        import torch

        return torch.frombuffer(data, dtype=dtypes.to_torch(dtype)).float().numpy()
    return None if dtype.startswith(("bits", "float4")) else numpy.frombuffer(data, dtype)


def rounded(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """To the nearest that a floating-point `dtype` holds, and ties to even, as torch does. NaN may become anything."""
    import numpy

    if dtype in dtypes.FLOAT8:
        import torch

        return torch.from_numpy(values).to(dtypes.to_torch(dtype)).float().numpy()
    with numpy.errstate(all="ignore"):
        if dtype != "bfloat16":
            return values.astype(dtype)
        bits = values.astype("f4", copy=False).view("u4")
    result = bits >> 16
    result &= 1
    result += bits
    result += 0x7FFF
    result &= 0xFFFF0000
    return result.view("f4")


def agree(precise: StoredTensor, rounded: StoredTensor, run: Run) -> bool:
    """Both dtypes must be in `DTYPES`."""
    return sample(precise, run, rounded.dtype) == sample(rounded, run, rounded.dtype)


def are_alike(one: StoredTensor, other: StoredTensor) -> bool:
    """Whether they have the same bits: all of them if they are small, and otherwise at many places."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    length = min(one.numel, _WINDOW_ELEMENTS)
    starts = {(one.numel - length) * index // (_WINDOWS - 1) for index in range(_WINDOWS)}
    return all(one.bytes_of(start, length) == other.bytes_of(start, length) for start in starts)


def are_close(one: StoredTensor, other: StoredTensor) -> bool:
    """Whether they could be two ranks' copies of one tensor, which rounding errors have moved apart."""
    if one.shape != other.shape or not {one.dtype, other.dtype} <= DTYPES:
        return are_alike(one, other)
    samples = [sample(tensor, Run(0, tensor.numel), "float32") for tensor in (one, other)]
    ours, theirs = ([value if value and math.isfinite(value) else 0.0 for value in own] for own in samples)
    return math.dist(ours, theirs) <= _DRIFT * math.hypot(*ours)


def varies(tensor: StoredTensor) -> bool:
    """Whether a sample shows more than one value, as it must to tell the tensor from others."""
    return tensor.dtype in DTYPES and len(set(sample(tensor, Run(0, tensor.numel), "float32"))) > 1


def sample(tensor: StoredTensor, run: Run, dtype: str) -> tuple[float | None, ...]:
    """Some values from the inside of `run`, rounded to `dtype`. NaN becomes None, which equals itself."""
    if run.length <= _SAMPLES * _SAMPLE_ELEMENTS:
        runs = [run]
    else:
        step = (run.length - _SAMPLE_ELEMENTS) // (_SAMPLES + 1)
        runs = [Run(run.offset + step * (index + 1), _SAMPLE_ELEMENTS) for index in range(_SAMPLES)]
    values = [value for part in runs for value in _values(tensor, part)]
    return tuple(None if math.isnan(value) else _round(value, dtype) for value in values)


def _values(tensor: StoredTensor, run: Run) -> tuple[float, ...]:
    data = tensor.bytes_of(*run)
    if tensor.dtype == "bfloat16":  # The top half of a float32.
        halves, data = data, bytearray(4 * run.length)
        data[2::4], data[3::4] = halves[::2], halves[1::2]
    return struct.unpack(f"<{run.length}{'e' if tensor.dtype == 'float16' else 'f'}", data)


def _round(value: float, dtype: str) -> float:
    """To nearest, and ties to even, as torch does."""
    if dtype == "bfloat16":
        (bits,) = struct.unpack("<I", struct.pack("<f", value))
        return struct.unpack("<f", struct.pack("<I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))[0]
    if dtype == "float16":
        overflows = abs(value) >= _FLOAT16_OVERFLOW
        return math.copysign(math.inf, value) if overflows else struct.unpack("<e", struct.pack("<e", value))[0]
    return value
