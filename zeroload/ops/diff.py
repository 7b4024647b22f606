"""How two checkpoints differ: the facts behind `zeroload diff`. Values are read a chunk at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from zeroload.core.catalog import Catalog, StoredTensor
from zeroload.core.checksums import Ledger
from zeroload.core.training import Training
from zeroload.formats import plain, rounding
from zeroload.formats.quantized import schemes
from zeroload.ops.inspect import moments_by_name, training_if_any


@dataclass
class Comparison:
    differences: dict[str, str] = field(default_factory=dict)
    """Each name that differs, and how."""
    unreadable: dict[str, str] = field(default_factory=dict)
    compared: int = 0
    other_dtype: int = 0
    largest: tuple[float, str] = (0.0, "")
    """The largest difference in value, even if it is within the tolerance, and where it is."""
    notes: list[str] = field(default_factory=list)


def compare(a: Catalog, b: Catalog, atol: float, with_state: bool) -> Comparison:
    """Values count, and dtypes don't. NaN equals NaN. Training state counts only if both have it."""
    if a.quantization != b.quantization:
        a, b = schemes.dequantized(a), schemes.dequantized(b)
    # A copy has the same checksums, so each side needs a ledger of its own.
    result, ledgers = Comparison(unreadable=a.unreadable | b.unreadable), (Ledger(), Ledger())
    state_a, state_b = (training_if_any(one) if with_state else None for one in (a, b))
    _compare_tensors(a, b, atol, result, ledgers)
    if state_a and state_b:
        moments = (Catalog(one.label, moments_by_name(state)) for one, state in ((a, state_a), (b, state_b)))
        _compare_tensors(next(moments), next(moments), atol, result, ledgers)
        result.differences |= _other_numbers(state_a, state_b)
    elif state_a or state_b:
        result.notes.append(f"Only {'A' if state_a else 'B'} has training state, so just the weights were compared.")
    for ledger in ledgers:
        ledger.settle()
        ledger.finish(math.inf)
    return result


def _other_numbers(a: Training[StoredTensor], b: Training[StoredTensor]) -> dict[str, str]:
    """The step, the loss scale, and the optimizer's numbers for each parameter that both have."""

    def numbers(state: Training[StoredTensor]) -> dict[str, int | float]:
        found = {"global_steps": state.record.global_steps, **state.record.loss_scale}
        for names, _, scalars, start in state.record.cohorts:
            where = f" from element {start:,}" * bool(start)
            found |= {f"{name} ({key}{where})": value for name in names for key, value in scalars.items()}
        return found

    left, right = numbers(a), numbers(b)
    return {key: f"{value} against {right[key]}" for key, value in left.items() if right.get(key, value) != value}


def _compare_tensors(a: Catalog, b: Catalog, atol: float, result: Comparison, ledgers: tuple[Ledger, Ledger]) -> None:
    left, right = _with_ties_of(b, a) | a.extra_state, _with_ties_of(a, b) | b.extra_state
    distances: dict[tuple[StoredTensor, StoredTensor], float] = {}  # So that a tie is read once.
    for name in left | right:
        if name in result.unreadable:
            continue
        if name not in left or name not in right:
            result.differences[name] = f"only in {'A' if name in left else 'B'}"
            continue
        result.compared += 1
        pair = one, other = left[name], right[name]
        if name in a.extra_state or name in b.extra_state:
            if name in a.tensors or name in b.tensors or _canonical(one) != _canonical(other):
                result.differences[name] = "extra state differs"
        elif one.shape != other.shape:
            result.differences[name] = f"shape {list(one.shape)} against {list(other.shape)}"
        else:
            if pair not in distances:
                chunks = (_chunks(name, tensor, ledger) for tensor, ledger in zip(pair, ledgers, strict=True))
                distances[pair] = _distance(one, other, zip(*chunks, strict=True))
            distance = distances[pair]
            result.other_dtype += one.dtype != other.dtype
            if distance > result.largest[0]:
                result.largest = distance, name
            if distance > atol:
                result.differences[name] = f"differs by up to {distance:.6g}"


def _with_ties_of(other: Catalog, catalog: Catalog) -> dict[str, StoredTensor]:
    """safetensors holds a tie under one name, so the other's ties say what else that tensor is called."""
    tensors = dict(catalog.tensors)
    for names in other.ties().values():
        if held := next((catalog.tensors[name] for name in names if name in catalog.tensors), None):
            tensors |= {name: held for name in names if name not in catalog.tensors}
    return tensors


def _canonical(extra_state: object) -> str:
    def ordered(value: dict[str, Any]) -> dict[str, Any]:
        return {"dict": sorted(value["dict"], key=json.dumps)} if "dict" in value else value

    return json.dumps(json.loads(json.dumps(plain.to_json(extra_state)), object_hook=ordered))


def _chunks(name: str, tensor: StoredTensor, ledger: Ledger) -> Iterator[bytearray]:
    chunks = tensor.chunks()
    while True:
        with ledger.reading(name):
            if (chunk := next(chunks, None)) is None:
                return
        yield chunk


def _distance(a: StoredTensor, b: StoredTensor, chunks: Iterable[tuple[bytearray, ...]]) -> float:
    largest = 0.0
    for one, other in chunks:
        if a.dtype == b.dtype and one == other:
            continue
        import numpy

        x, y = rounding.values_of(one, a.dtype), rounding.values_of(other, b.dtype)
        if x is None or y is None:
            return math.inf
        with numpy.errstate(all="ignore"):
            unequal = (x != y) & ((x == x) | (y == y))
            wide = numpy.result_type(x, y, numpy.float64)
            gaps = numpy.abs(x[unequal].astype(wide) - y[unequal].astype(wide))
        if gaps.size:
            # Integers past 2**53 can differ and still be one float.
            largest = max(largest, math.inf if numpy.isnan(gaps).any() else float(gaps.max()) or 1.0)
    return largest
