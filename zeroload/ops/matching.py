"""Which source goes into which live tensor, and all that can be known to be wrong before a byte is written."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from zeroload.core import dtypes
from zeroload.core.catalog import StoredTensor
from zeroload.core.errors import CheckpointError, MismatchError, UnsupportedError, shorten
from zeroload.core.names import suggest_rename
from zeroload.core.patching import without_collections
from zeroload.core.reports import LoadReport
from zeroload.core.runs import Placement, Run
from zeroload.models.tensors import LiveTensor, refuse_opaque, weight_alone
from zeroload.models.transformers import models as hf
from zeroload.ops.call import Call
from zeroload.ops.sources.state import Batch, OnMismatch, SourceState
from zeroload.transfer.buffers import Buffer
from zeroload.transfer.execute import Executor
from zeroload.transfer.memory import same_values
from zeroload.transfer.tensors import Move, Region, Sink, Tensor

_INTEGERS = {"bool", "int8", "uint8", "int16", "int32", "int64"}
_COMPLEX = {"complex64", "complex128"}
_LORA = re.compile(r"\.lora_(embedding_)?A\b")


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


@without_collections()
def match(wanted: Mapping[LiveTensor, list[str]], values: Mapping[str, Any], on_mismatch: OnMismatch) -> Match:
    """`wanted` gives the selected names of each tensor. A tie needs a value under just one of them."""
    result = Match()
    for tensor, names in wanted.items():
        source = values.get(names[0])
        if len(names) == 1 and type(source) is Tensor and (source.shape, source.dtype) == (tensor.shape, tensor.dtype):
            result.pairs.append(Pair(names[0], source, tensor, source.whole))
            continue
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
    """Casts other than float to float must also keep every value, which `_needs_exact_cast` marks for checking."""
    both = {dtype, tensor.dtype}
    if len(both) == 1 or both <= dtypes.FLOATS or both <= _COMPLEX or both <= _INTEGERS:
        return True
    # Masks and counters change between float and integer from one release of a model to the next. Weights don't.
    return not tensor.is_parameter and both <= _INTEGERS | dtypes.FLOATS


def _needs_exact_cast(pair: Pair) -> bool:
    return not {pair.source.dtype, pair.tensor.dtype} <= dtypes.FLOATS


def explain(
    problems: Collection[str],
    missing: Mapping[str, object],
    unexpected: Mapping[str, object],
    resizing: bool,
    cause: str | None = None,
) -> str:
    """The body of a `MismatchError`. `missing` and `unexpected` give each name's shape."""
    lines = []
    if problems:
        lines.append(f"Mismatched ({len(problems):,}):\n    " + shorten(problems, "\n    "))
        advice = "on_mismatch='skip' keeps the model's values for a wrong shape, and exclude= leaves out any name"
        advice = f"{advice}." if resizing else f"{advice}; on_mismatch='resize' copies the rows that both have."
        lines += [] if cause else [advice]
    for title, shapes in (("Missing from the source", missing), ("Not in the model", unexpected)):
        if shapes:
            named = (name if shape is None else f"{name} {shape}" for name, shape in shapes.items())
            lines.append(f"{title} ({len(shapes):,}): {shorten(named)}")
    if cause:
        lines.insert(0, cause)
    elif rename := suggest_rename(unexpected, missing):
        lines.append(f"Try rename={rename!r}.")
    elif missing or unexpected:
        lines.append("Map names with rename=, or leave some out with exclude=. Or pass strict=False to load what fits.")
    return "\n  ".join(lines)


class Checks:
    """Checks that read values, as moves whose targets only look. They run together, in one pass over the sources."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._ranks = executor, executor.group.ranks
        self._moves: list[Move] = []
        self._failed: set[str] = set()

    def equal(self, name: str, source: Tensor, run: Run, reference: Tensor) -> None:
        """That a run of the source equals the reference. The ranks that hold the reference compare."""
        if reference.has_derived:
            reference = Tensor.in_memory(self._executor.whole(name, reference), self._executor.everyone)
        target = reference.mapped(lambda one: self._comparing(name, one, source.dtype, one.shared_out(self._ranks)))
        self._moves.append(Move(name, source, target, run))

    def is_held(self, name: str, source: Tensor, run: Run, tensor: LiveTensor) -> None:
        """That every copy of a live tensor equals a run of the source, rounded. Of a buffer, the first counts."""

        def comparing(held: Region) -> Region:
            where = held.placement if tensor.is_parameter else Placement.on(held.placement.ranks[0])
            return self._comparing(name, held, tensor.dtype, where)

        self._moves.append(Move(name, source, tensor.target(weight_alone).mapped(comparing), run))

    def survives_cast(self, name: str, source: Tensor, dtype: str) -> None:
        def is_exact(_: Run, values: torch.Tensor) -> bool:
            cast, wide = values.to(dtypes.to_torch(dtype)), torch.complex128
            # A round trip alone would miss a change of sign.
            return same_values(cast.to(values.dtype), values) and same_values(cast.to(wide), values.to(wide))

        self._look_at(name, source, source.whole, self._sink(name, source.dtype, is_exact))

    def stays_finite(self, name: str, source: Tensor, run: Run, dtype: str) -> None:
        self._look_at(name, source, run, Sink(dtype, None))

    def failed(self, counted: bool = False) -> set[str]:
        """Collective. The names whose check failed on any rank."""
        if not self._moves:
            return set()
        overflowed = self._executor.move(self._moves, counted)
        return overflowed | self._executor.group.union("checking values", self._failed)

    def _look_at(self, name: str, source: Tensor, run: Run, sink: Sink) -> None:
        self._moves.append(Move(name, source, Tensor.of(source.shape, sink, source.shared_out(self._ranks)), run))

    def _comparing(self, name: str, reference: Region, dtype: str, where: Placement) -> Region:
        def is_equal(run: Run, values: torch.Tensor) -> bool:
            if isinstance(data := reference.data, Buffer):
                return same_values(values, data.pieces[0].read(run).cpu().to(values.dtype))
            assert isinstance(data, StoredTensor)
            return same_values(
                values, torch.frombuffer(data.bytes_of(*run), dtype=dtypes.to_torch(data.dtype)).to(values.dtype)
            )

        return reference._replace(data=self._sink(name, dtype, is_equal), placement=where)

    def _sink(self, name: str, dtype: str, is_right: Callable[[Run, torch.Tensor], bool]) -> Sink:
        failed = self._failed  # A sink that had `self` would be in a cycle with the moves.

        def look(run: Run, data: memoryview) -> None:
            if not is_right(run, torch.frombuffer(data, dtype=dtypes.to_torch(dtype))):
                failed.add(name)

        return Sink(dtype, look)


def match_batch(incoming: SourceState, batch: Batch, report: LoadReport) -> Match:
    """Match one batch, and add its names to the report."""
    module = incoming.view.base
    given = (name for one, names in batch.wanted.items() if one.is_opaque for name in names if name in batch.values)
    refuse_opaque([*given], "Load the base with transformers, and here only the adapter, or pass exclude=.")
    matched = match(batch.wanted, batch.values, incoming.options.on_mismatch)
    matched.missing += batch.missing
    optional = incoming.optional | hf.may_be_missing(module, matched.missing)
    if kept := [name for name in matched.missing if name in optional and name not in batch.new_buffers]:
        report.notes.append(f"The model allows these to be missing, and they keep their values: {shorten(kept)}")
    ignored = hf.may_be_unexpected(module, list(batch.unexpected))
    report.missing_keys += [name for name in matched.missing if name not in optional]
    report.unexpected_keys += [name for name in batch.unexpected if name not in ignored]
    report.mismatched_keys += matched.mismatched
    return matched


def check_batch(
    call: Call, incoming: SourceState, batch: Batch, matched: Match, report: LoadReport, written: int
) -> None:
    """Raise for anything that would make this batch's load wrong. It reads only ties and casts that may lose values."""
    state = f"Load hooks have already written {written:,} tensors." if written else "The model is unchanged."
    refuse_damage(incoming, matched, f" {state}")
    _refuse_dropped_scales(incoming, batch, matched.pairs, state)
    if call.model.is_shadow:
        matched.problems |= {name: f"{name} has another shape in the source" for name in batch.new_buffers}

    checks, problems = Checks(call.executor), {}
    for first, twin in matched.twins:
        problems[twin.name] = (
            f"{first.name} and {twin.name} are one tensor in the model but differ in the source: "
            "untie them in the model, or exclude one"
        )
        if first.source.shape != twin.source.shape:
            matched.problems[twin.name] = problems[twin.name]
        else:
            checks.equal(twin.name, twin.source, twin.run, first.source)
    cast = [pair for pair in matched.pairs if pair.source.dtype != pair.tensor.dtype]
    for pair in filter(_needs_exact_cast, cast):
        problems[pair.name] = (
            f"{pair.name} is {pair.source.dtype} with values that the model's {pair.tensor.dtype} can't hold"
        )
        checks.survives_cast(pair.name, pair.source, pair.tensor.dtype)
    for pair in filter(_is_likely_to_overflow, cast):
        problems[pair.name] = (
            f"{pair.name} has finite values that are too large for the model's {pair.tensor.dtype}: "
            "give the model a type with a wider range"
        )
        checks.stays_finite(pair.name, pair.source, pair.run, pair.tensor.dtype)
    for pair in matched.pairs:
        if pair.tensor in call.model.borrowed:
            problems[pair.name] = (
                f"{pair.name} is frozen, so the Average reads it from the model, which has other values than the "
                "source: load those into the model"
            )
            checks.is_held(pair.name, pair.source, pair.run, pair.tensor)
    matched.pairs = [pair for pair in matched.pairs if pair.tensor not in call.model.borrowed]
    if failed := checks.failed():
        call.executor.finish_checks()  # Damage would be the real cause.
    for name in sorted(failed):
        matched.problems[name] = problems[name]
        report.mismatched_keys.append(name)

    missing, unexpected = {}, {}
    if incoming.options.strict:
        tensors = call.model.by_name
        missing = {name: list(tensors[name].shape) if name in tensors else None for name in report.missing_keys}
        values = {name: batch.unexpected.get(name) for name in report.unexpected_keys}
        unexpected = {name: list(value.shape) if isinstance(value, Tensor) else None for name, value in values.items()}
    if matched.problems or missing or unexpected:
        cause = _about_lora(call, batch, matched.problems, unexpected)
        details = explain(
            matched.problems.values(), missing, unexpected, incoming.options.on_mismatch == "resize", cause
        )
        lines = [f"The weights in {incoming.label} don't fit the model. {state}", details, *report.notes]
        raise MismatchError("\n  ".join(lines), report)


def _about_lora(call: Call, batch: Batch, mismatched: Collection[str], unexpected: Collection[str]) -> str | None:
    """Such names and shapes have one cause, which no option would cure."""
    for name in mismatched:
        if _LORA.search(name) and (theirs := batch.values[name].shape[0]) != (
            ours := call.model.by_name[name].shape[0]
        ):
            return f"The source's LoRA has rank {theirs}, and the model's has rank {ours}. Build it with r={theirs}."
    return without_adapter(call.model.by_name, unexpected)


def without_adapter(model_names: Collection[str], source_names: Collection[str]) -> str | None:
    if not any(map(_LORA.search, source_names)) or any(map(_LORA.search, model_names)):
        return None
    return (
        "The source holds a LoRA adapter, and the model has none. Wrap the model with PEFT's get_peft_model first, "
        "or merge the adapter into its base with `zeroload convert --merge-lora`."
    )


def _is_likely_to_overflow(pair: Pair) -> bool:
    """bfloat16 has nearly all of float32's range. Only masks go beyond it, so weights aren't read twice for that."""
    cast = pair.source.dtype, pair.tensor.dtype
    return dtypes.may_overflow(*cast) and not (cast == ("float32", "bfloat16") and pair.tensor.is_parameter)


def refuse_overflow(overflowed: set[str], report: LoadReport) -> None:
    """After moves into the model or its optimizer, raise if a cast has turned a finite value into inf."""
    if names := sorted(overflowed):
        report.mismatched_keys += names
        raise MismatchError(
            f"Finite values were too large for the type that they went into, and are now inf, in: {shorten(names)}. "
            "The model has been changed, and is not fit for use until it is loaded again. Give it a type with a wider "
            "range, or load another checkpoint.",
            report,
        )


def _refuse_dropped_scales(incoming: SourceState, batch: Batch, pairs: list[Pair], state: str) -> None:
    """By the sources' own names, since renames, filters and conversions can part a weight from its scales."""

    def stored() -> Iterator[tuple[str, Tensor]]:
        return itertools.chain.from_iterable(source.tensors.items() for source in incoming.sources)

    quantized = {data: name for name, one in stored() if one.dtype in dtypes.QUANTIZED for data in one.origins()}
    if not quantized:
        return
    taken = [(quantized[one], one, pair) for pair in pairs for one in pair.source.origins() if one in quantized]
    taken.sort(key=lambda one: one[0])  # So that every rank says the same.
    names = [name for source in incoming.sources for name in source.names]
    dtypes.refuse_scaled_float8(((name, one.dtype, pair.tensor.dtype) for name, one, pair in taken), names)
    left = {one for value in batch.unexpected.values() if isinstance(value, Tensor) for one in value.origins()}
    scales = dtypes.own_scales(name for name, tensor in stored() if not left.isdisjoint(tensor.origins()))
    if lost := [scale for name, _, _ in taken for scale in scales.get(name, ())]:
        raise UnsupportedError(
            f"The model would get quantized weights of {incoming.label}, but has no place for their scales: "
            f"{shorten(lost)}. {state} Map the scales with rename=, or dequantize the checkpoint first."
        )


def refuse_damage(incoming: SourceState, matched: Match, state: str) -> None:
    if matched.hollow:
        raise CheckpointError(
            f"{incoming.label} is hollow: {len(matched.hollow):,} tensors were saved without their data, as a ZeRO-3 "
            f"model's state_dict() gives them: {shorten(matched.hollow)}.{state} Save again with zeroload.save, "
            "pass the model itself as the source, or leave these out with exclude=."
        )
    if lost := [f"{name} ({incoming.unreadable[name]})" for name in matched.missing if name in incoming.unreadable]:
        raise CheckpointError(
            f"{incoming.label} can't give {len(lost):,} of the model's names: {shorten(lost, '; ')}.{state} "
            "Leave them out with exclude=, or take them from another source: [base, this one]."
        )
