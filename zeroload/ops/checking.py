"""Everything that can be known to be wrong with a load before its first byte is written."""

from __future__ import annotations

from collections.abc import Sequence

from zeroload.core import casting
from zeroload.core.errors import CheckpointError, MismatchError, UnsupportedError, shorten
from zeroload.core.reports import LoadReport
from zeroload.models.transformers import models as hf
from zeroload.ops.call import Call
from zeroload.ops.matching import Match, OnMismatch, Pair, explain, match, needs_exact_cast
from zeroload.ops.offers import Offer, Part
from zeroload.transfer import derived
from zeroload.transfer.comparing import Checks
from zeroload.transfer.ends import Source
from zeroload.transfer.plan import Move


def match_part(offer: Offer, part: Part, on_mismatch: OnMismatch, report: LoadReport) -> Match:
    """Match one part, and add its names to the report."""
    module = offer.view.base
    matched = match(part.wanted, part.values, on_mismatch)
    matched.missing += part.missing
    optional = offer.optional | hf.may_be_missing(module, matched.missing)
    if kept := [name for name in matched.missing if name in optional and name not in part.new_buffers]:
        report.notes.append(f"The model allows these to be missing, and they keep their values: {shorten(kept)}")
    ignored = hf.may_be_unexpected(module, list(part.unexpected))
    report.missing_keys += [name for name in matched.missing if name not in optional]
    report.unexpected_keys += [name for name in part.unexpected if name not in ignored]
    report.mismatched_keys += matched.mismatched
    return matched


def check_part(
    call: Call,
    offer: Offer,
    part: Part,
    matched: Match,
    report: LoadReport,
    strict: bool,
    on_mismatch: OnMismatch,
    written: int,
) -> None:
    """Raise for anything that would make this part's load wrong. It reads only ties and casts that may lose values."""
    state = f"Load hooks have already written {written:,} tensors." if written else "The model is unchanged."
    refuse_damage(offer, matched, f" {state}")
    _refuse_dropped_scales(offer, part, matched.pairs, state)

    checks, problems = Checks(call.mover), {}
    for first, twin in matched.twins:
        problems[twin.name] = (
            f"{first.name} and {twin.name} are one tensor in the model but differ in the source: "
            "untie them in the model, or exclude one"
        )
        if first.source.shape != twin.source.shape:
            matched.problems[twin.name] = problems[twin.name]
        else:
            checks.equal(twin.name, twin.source, twin.run, first.source, call.mover.shared_out(first.source))
    for pair in filter(needs_exact_cast, matched.pairs):
        problems[pair.name] = (
            f"{pair.name} is {pair.source.dtype} with values that the model's {pair.tensor.dtype} can't hold"
        )
        checks.survives_cast(pair.name, pair.source, pair.tensor.dtype)
    for pair in filter(_is_likely_to_overflow, matched.pairs):
        problems[pair.name] = (
            f"{pair.name} has finite values that are too large for the model's {pair.tensor.dtype}: "
            "give the model a type with a wider range"
        )
        checks.stays_finite(pair.name, pair.source, pair.run, pair.tensor.dtype)
    for name in sorted(checks.failed()):
        matched.problems[name] = problems[name]
        report.mismatched_keys.append(name)

    missing, unexpected = {}, {}
    if strict:
        tensors = call.model.by_name
        missing = {name: list(tensors[name].shape) if name in tensors else None for name in report.missing_keys}
        values = {name: part.unexpected.get(name) for name in report.unexpected_keys}
        unexpected = {name: list(value.shape) if isinstance(value, Source) else None for name, value in values.items()}
    if matched.problems or missing or unexpected:
        details = explain(matched.problems.values(), missing, unexpected, resizing=on_mismatch == "resize")
        lines = [f"The weights in {offer.label} don't fit the model. {state}", details, *report.notes]
        raise MismatchError("\n  ".join(lines), report)


def _is_likely_to_overflow(pair: Pair) -> bool:
    """bfloat16 has nearly all of float32's range. Only masks go beyond it, so weights aren't read twice for that."""
    cast = pair.source.dtype, pair.tensor.dtype
    return casting.may_overflow(*cast) and not (cast == ("float32", "bfloat16") and pair.tensor.is_parameter)


def refuse_overflow(call: Call, moves: Sequence[Move], report: LoadReport) -> None:
    """Collective. After moves into the model or its optimizer, raise if a cast has turned a finite value into inf."""
    casts = {(move.source.dtype, move.target.dtype) for move in moves if isinstance(move.target, Source)}
    if not any(casting.may_overflow(*cast) for cast in casts):
        return
    if names := sorted(call.group.union("checking casts", (move.name for move in moves if move.target.overflowed))):
        report.mismatched_keys += names
        raise MismatchError(
            f"Finite values were too large for the type that they went into, and are now inf, in: {shorten(names)}. "
            "The model has been changed, and is not fit for use until it is loaded again. Give it a type with a wider "
            "range, or load another checkpoint.",
            report,
        )


def _refuse_dropped_scales(offer: Offer, part: Part, pairs: list[Pair], state: str) -> None:
    """By the sources' own names, since renames, filters and conversions can part a weight from its scales."""
    stored = [(name, v) for source in offer.sources for name, v in source.values.items() if isinstance(v, Source)]
    quantized = {value: name for name, value in stored if value.dtype in casting.QUANTIZED}
    if not quantized:
        return
    taken = [(quantized[one], one, pair) for pair in pairs for one in derived.origins(pair.source) if one in quantized]
    taken.sort(key=lambda one: one[0])  # So that every rank says the same.
    names = [name for source in offer.sources for name in (*source.values, *source.unreadable)]
    casting.refuse_scaled_float8(((name, one.dtype, pair.tensor.dtype) for name, one, pair in taken), names)
    left = {one for value in part.unexpected.values() if isinstance(value, Source) for one in derived.origins(value)}
    scales = casting.own_scales(name for name, value in stored if value in left)
    if lost := [scale for name, _, _ in taken for scale in scales.get(name, ())]:
        raise UnsupportedError(
            f"The model would get quantized weights of {offer.label}, but has no place for their scales: "
            f"{shorten(lost)}. {state} Map the scales with rename=, or dequantize the checkpoint first."
        )


def refuse_damage(offer: Offer, matched: Match, state: str) -> None:
    if matched.hollow:
        raise CheckpointError(
            f"{offer.label} is hollow: {len(matched.hollow):,} tensors were saved without their data, as a ZeRO-3 "
            f"model's state_dict() gives them: {shorten(matched.hollow)}.{state} Save again with zeroload.save, "
            "pass the model itself as the source, or leave these out with exclude=."
        )
    if lost := [f"{name} ({offer.unreadable[name]})" for name in matched.missing if name in offer.unreadable]:
        raise CheckpointError(
            f"{offer.label} can't give {len(lost):,} of the model's names: {shorten(lost, '; ')}.{state} "
            "Leave them out with exclude=, or take them from another source: [base, this one]."
        )
