"""Whether one tensor is a copy of another, rounded or exact, judged by samples. It needs no torch or NumPy."""

from __future__ import annotations

import math
import struct

from zeroload.core.catalog import StoredTensor
from zeroload.core.runs import Run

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
