"""Stored bytes as NumPy values. NumPy is imported only when they are looked at, and torch only for float8."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from zeroload.core import dtypes

if TYPE_CHECKING:
    from numpy.typing import NDArray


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
