"""Element types by their torch names ("bfloat16"), and when a cast between them loses more than precision.

Describing a checkpoint by these names needs no torch.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from zeroload.core.errors import CheckpointError, UnsupportedError, shorten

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


# Types whose values mean nothing without the scales that may lie beside them.
QUANTIZED = FLOAT8 | {"int8", "uint8", "float4_e2m1fn_x2"}
CODES = QUANTIZED | {"int32"}
"""With the words that smaller integers are packed into."""
_SCALE_AFTER = re.compile(r"(.+?)(?:_quantizer)?[._]_?(?:scales?(?:_inv|_2)?|absmax)")
_SCALE_BEFORE = re.compile(r"(.*\.)?scale_(\w+)")


def saved_dtype(dtype: str, wanted: str | None) -> str:
    """The type that a tensor is written in: only floating-point tensors are cast."""
    return wanted if wanted and dtype in FLOATS else dtype


def parse_dtype(dtype: object) -> str | None:
    """The name of a user's `dtype=`."""
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    name = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(name, name)
    if name not in FLOATS:
        raise ValueError(f"dtype must be a floating-point type such as torch.bfloat16, or None, not {dtype!r}")
    return name


@functools.cache
def overflow_limit(source: torch.dtype, target: torch.dtype) -> float | None:
    """The least magnitude that rounds past the largest `target` value, or None if no `source` value does."""
    import torch

    if not {from_torch(source), from_torch(target)} <= FLOATS:
        return None
    info = torch.finfo(target)
    limit = info.max + info.eps * 2.0 ** (math.frexp(info.max)[1] - 2)
    return limit if torch.finfo(source).max >= limit else None


def may_overflow(source: str, target: str) -> bool:
    is_float_cast = source != target and {source, target} <= FLOATS
    return is_float_cast and overflow_limit(to_torch(source), to_torch(target)) is not None


def overflows(values: torch.Tensor, target: torch.dtype) -> bool:
    """Whether a cast would take any finite value of a non-empty host tensor out of range."""
    limit = overflow_limit(values.dtype, target)
    if limit is None:
        return False
    if values.element_size() == 1:
        values = values.float()  # float8 has no reductions
    if values.element_size() >= 4 and values.dot(values).item() < limit * limit / 2:  # The fastest pass there is.
        return False
    low, high = values.aminmax()
    if -limit < low.item() and high.item() < limit:
        return False
    return peak(values).item() >= limit


def peak(values: torch.Tensor) -> torch.Tensor:
    """The largest finite magnitude, as one element."""
    values = values.float() if values.element_size() == 1 else values  # float8 has no reductions.
    return values.nan_to_num(0.0, 0.0, 0.0).abs_().amax().view(1)


def overflow_error(names: Iterable[str], dtype: str | None) -> CheckpointError:
    return CheckpointError(
        f"Casting to {dtype} would turn finite values into inf in: {shorten(names)}. "
        "Choose a dtype with a wider range, or leave these out with exclude=."
    )


def own_scales(names: Iterable[str]) -> Mapping[str, list[str]]:
    """The scales that are named after a tensor, by that tensor: `w_scale_inv`, `w.absmax` and `scale_w` are `w`'s."""
    found: dict[str, list[str]] = {}
    for name in names:
        if match := _SCALE_AFTER.fullmatch(name) or _SCALE_BEFORE.fullmatch(name):
            found.setdefault("".join(match.groups("")), []).append(name)
    return found


def refuse_scaled_float8(cast: Iterable[tuple[str, str, str]], all_names: Iterable[str]) -> None:
    """Refuse to cast quantized weights away from their scales. `cast` lists each tensor's name, type and new type."""
    quantized = {name: old for name, old, new in cast if old != new and old in QUANTIZED}
    if not quantized:
        return
    names = list(all_names)
    scales = own_scales(names)
    scaled_modules = {module for module, _, leaf in (name.rpartition(".") for name in names) if "scale" in leaf}
    if scaled := [
        name
        for name, old in quantized.items()
        if name in scales or (old in FLOAT8 and name.rpartition(".")[0] in scaled_modules)
    ]:
        raise UnsupportedError(
            f"These {quantized[scaled[0]]} tensors have scale tensors beside them, and a cast without the scales gives "
            f"wrong weights: {shorten(scaled)}. Keep their type, or dequantize them with the tool that made them."
        )
