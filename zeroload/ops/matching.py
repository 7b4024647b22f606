"""Which source goes into which live tensor, and everything that stands in the way."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zeroload.core import dtypes
from zeroload.core.errors import shorten
from zeroload.core.names import suggest_rename
from zeroload.core.runs import Run
from zeroload.models.tensors import LiveTensor
from zeroload.transfer.tensors import Tensor

OnMismatch = str | Mapping[str, str]
_POLICIES = ("error", "skip", "resize")
_INTEGERS = {"bool", "int8", "uint8", "int16", "int32", "int64"}
_COMPLEX = {"complex64", "complex128"}


class Pair(NamedTuple):
    name: str
    source: Tensor
    tensor: LiveTensor
    run: Run


@dataclass
class Match:
    pairs: list[Pair] = field(default_factory=list)
    twins: list[tuple[Pair, Pair]] = field(default_factory=list)
    """Two stored tensors for one tied live tensor: they must be equal."""
    missing: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    hollow: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """The mismatches that `on_mismatch` does not forgive, in words."""


def check_on_mismatch(on_mismatch: OnMismatch) -> None:
    for policy in on_mismatch.values() if isinstance(on_mismatch, Mapping) else [on_mismatch]:
        if policy not in _POLICIES:
            raise ValueError(f"on_mismatch must be 'error', 'skip', 'resize' or {{glob: one of these}}, not {policy!r}")


def match(wanted: Mapping[LiveTensor, list[str]], values: Mapping[str, Any], on_mismatch: OnMismatch) -> Match:
    """`wanted` gives the selected names of each tensor. A tie needs a value under just one of them."""
    result = Match()
    for tensor, names in wanted.items():
        given = [name for name in names if isinstance(values.get(name), Tensor)]
        if not given:
            result.missing += names
        pairs = [pair for name in given if (pair := _fit(name, values[name], tensor, on_mismatch, result))]
        if pairs:
            first = max(pairs, key=lambda pair: dtypes.ITEMSIZE[pair.source.dtype])
            result.pairs.append(first)
            result.twins += [(first, pair) for pair in pairs if pair.source is not first.source]
    return result


def _fit(name: str, source: Tensor, tensor: LiveTensor, on_mismatch: OnMismatch, result: Match) -> Pair | None:
    # PyTorch before 0.4 stored scalars as one-element vectors.
    same_shape = source.shape == tensor.shape or (source.shape, tensor.shape) == ((1,), ())
    castable = _castable(source.dtype, tensor)
    if same_shape and castable:
        return Pair(name, source, tensor, source.whole)
    if source.shape == (0,) and 0 not in tensor.shape:
        result.hollow.append(f"{name} (the model's is {list(tensor.shape)})")
        return None
    result.mismatched.append(name)
    policy = _policy(tensor.names, on_mismatch)
    resizable = castable and bool(source.shape and tensor.shape) and source.shape[1:] == tensor.shape[1:]
    if policy == "resize" and resizable:
        return Pair(name, source, tensor, Run(0, min(source.whole.length, math.prod(tensor.shape))))
    if policy != "skip":
        if same_shape:
            stored, live = source.dtype, f"{tensor.dtype} (quantized weights are never cast)"
        else:
            stored, live = str(list(source.shape)), str(list(tensor.shape))
        result.problems[name] = f"{name} is {stored} in the source and {live} in the model"
    return None


def _policy(names: list[str], on_mismatch: OnMismatch) -> str:
    if isinstance(on_mismatch, str):
        return on_mismatch
    fitting = (policy for glob, policy in on_mismatch.items() if any(fnmatch.fnmatchcase(n, glob) for n in names))
    return next(fitting, "error")


def _castable(dtype: str, tensor: LiveTensor) -> bool:
    """Casts other than float to float must also keep every value, which `needs_exact_cast` marks for checking."""
    both = {dtype, tensor.dtype}
    if len(both) == 1 or both <= dtypes.FLOATS or both <= _COMPLEX or both <= _INTEGERS:
        return True
    # Masks and counters change between float and integer from one release of a model to the next. Weights don't.
    return not tensor.is_parameter and both <= _INTEGERS | dtypes.FLOATS


def needs_exact_cast(pair: Pair) -> bool:
    both = {pair.source.dtype, pair.tensor.dtype}
    return len(both) > 1 and not both <= dtypes.FLOATS


def explain(
    problems: Collection[str], missing: Mapping[str, object], unexpected: Mapping[str, object], resizing: bool
) -> str:
    """The body of a `MismatchError`. `missing` and `unexpected` give each name's shape."""
    lines = []
    if problems:
        lines.append(f"Mismatched ({len(problems):,}):\n    " + shorten(problems, "\n    "))
        advice = "on_mismatch='skip' keeps the model's values for a wrong shape, and exclude= leaves out any name"
        lines.append(f"{advice}." if resizing else f"{advice}; on_mismatch='resize' copies the rows that both have.")
    for title, shapes in (("Missing from the source", missing), ("Not in the model", unexpected)):
        if shapes:
            named = (name if shape is None else f"{name} {shape}" for name, shape in shapes.items())
            lines.append(f"{title} ({len(shapes):,}): {shorten(named)}")
    if rename := suggest_rename(unexpected, missing):
        lines.append(f"Try rename={rename!r}.")
    elif missing or unexpected:
        lines.append("Map names with rename=, leave some out with exclude=, or pass strict=False to load what fits.")
    return "\n  ".join(lines)
