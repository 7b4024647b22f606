"""What a checkpoint is, and how two differ: the facts behind `zeroload inspect` and `zeroload diff`.

Values are read a chunk at a time. NumPy is imported only to look at them, and torch only for float8.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from zeroload.core.catalog import Catalog, Facts, StoredTensor
from zeroload.core.errors import CheckpointError, shorten
from zeroload.formats import plain, rounding
from zeroload.formats.nested import is_extra_state


def describe(catalog: Catalog, check: bool) -> dict[str, Any]:
    """Everything that `inspect` says, as JSON values. `check` also reads every byte."""
    ties = catalog.ties()
    lost = [name for name in catalog.unreadable if not is_extra_state(name)]
    problems = {}
    if damage := _damaged_state(catalog) + (_damage(catalog) if check else []):
        problems["damaged"] = damage
    if hollow := catalog.hollow() or (lost if catalog.facts.writer == "DeepSpeed" else []):
        problems["hollow"] = [f"{len(hollow):,} tensors were saved without their data: {shorten(hollow)}"]
    elif lost:
        problems["incomplete"] = [f"{len(lost):,} names can't be read: {shorten(lost)}"]
    elif catalog.incomplete:
        problems["incomplete"] = [catalog.incomplete]
    elements: Counter[str] = Counter()
    for tensor in ties:
        elements[tensor.dtype] += tensor.numel
    return {
        "source": catalog.label,
        "status": next(iter(problems), "whole"),
        "problems": [problem for some in problems.values() for problem in some],
        **_stated(catalog.facts),
        "checked": check,
        "elements": sum(elements.values()),
        "bytes": sum(tensor.nbytes for tensor in ties),
        "dtypes": dict(elements.most_common()),
        "tensors": {
            name: {"dtype": tensor.dtype, "shape": list(tensor.shape), "bytes": tensor.nbytes}
            | ({"tied_to": ties[tensor][0]} if ties[tensor][0] != name else {})
            for name, tensor in catalog.tensors.items()
        },
        "extra_state": list(catalog.extra_state),
        "unreadable": catalog.unreadable,
        "notes": catalog.notes,
    }


def _stated(facts: Facts) -> dict[str, Any]:
    always = ("ranks", "step") if facts.writer == "DeepSpeed" else ()
    stated = {key: value for key, value in facts._asdict().items() if value is not None or key in always}
    return {"training state" if key == "state_folder" else key: value for key, value in stated.items()}


def _damaged_state(catalog: Catalog) -> list[str]:
    try:
        if catalog.training and catalog.facts.resumable:
            catalog.training()
    except CheckpointError as error:
        return [str(error)]
    return []


def _damage(catalog: Catalog) -> list[str]:
    problems, not_finite = [], []
    for check in catalog.checks:
        try:
            check()
        except CheckpointError as error:
            problems.append(str(error))
    for tensor, names in catalog.ties().items():
        try:
            if not all([_is_finite(data, tensor.dtype) for data in tensor.chunks()]):  # noqa: C419 - read it all
                not_finite.append(names[0])
        except CheckpointError as error:
            problems.append(str(error))
    if not_finite:
        problems.append(f"{len(not_finite):,} tensors hold NaN or inf: {shorten(not_finite)}")
    return list(dict.fromkeys(problems))


def _is_finite(data: bytearray, dtype: str) -> bool:
    import numpy

    values = rounding.values_of(data, dtype)
    return values is None or bool(numpy.isfinite(values).all())


@dataclass
class Comparison:
    differences: dict[str, str] = field(default_factory=dict)
    """Each name that differs, and how."""
    unreadable: dict[str, str] = field(default_factory=dict)
    compared: int = 0
    other_dtype: int = 0
    largest: tuple[float, str] = (0.0, "")
    """The largest difference in value, even if it is within the tolerance, and where it is."""


def compare(a: Catalog, b: Catalog, atol: float) -> Comparison:
    """Values count, and dtypes don't. NaN equals NaN."""
    result = Comparison(unreadable=a.unreadable | b.unreadable)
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
                distances[pair] = _distance(one, other)
            distance = distances[pair]
            result.other_dtype += one.dtype != other.dtype
            if distance > result.largest[0]:
                result.largest = distance, name
            if distance > atol:
                result.differences[name] = f"differs by up to {distance:.6g}"
    return result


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


def _distance(a: StoredTensor, b: StoredTensor) -> float:
    largest = 0.0
    for one, other in zip(a.chunks(), b.chunks(), strict=True):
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
