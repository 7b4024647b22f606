"""Element types by their torch names ("bfloat16"), so that describing a checkpoint needs no torch."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

FLOAT8 = frozenset({"float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"})
# The types that a cast applies to. Packed float4 is not one: torch has no arithmetic for it.
FLOATS = FLOAT8 | {"float16", "bfloat16", "float32", "float64"}

_BY_ITEMSIZE = {
    1: [*FLOAT8, "bool", "int8", "uint8", "float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"],
    2: ["float16", "bfloat16", "int16", "uint16", "bits16"],
    4: ["float32", "int32", "uint32", "complex32"],
    8: ["float64", "int64", "uint64", "complex64"],
    16: ["complex128"],
}
ITEMSIZE = {name: size for size, names in _BY_ITEMSIZE.items() for name in names}


def rounds(source: str, target: str) -> bool:
    """Whether a cast between floating-point types can lose precision."""
    return source != target and source in FLOATS and ITEMSIZE[source] >= ITEMSIZE[target]


@functools.cache
def from_torch(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_torch(dtype: str) -> torch.dtype:
    import torch

    return getattr(torch, dtype)
