"""`load`: stored → live."""

from __future__ import annotations

import math
from functools import partial
from operator import attrgetter
from typing import Any

import torch.distributed as dist
from torch import nn

from zeroload.core import dtypes
from zeroload.core.errors import MismatchError, UnsupportedError, shorten
from zeroload.core.names import Patterns, Rename, Selection, suggest_rename
from zeroload.core.reports import LoadReport
from zeroload.models.deepspeed import optimizer_state, partitions
from zeroload.models.transformers.views import Inbound
from zeroload.models.unwritten import check_buffers
from zeroload.ops.call import Call, collective
from zeroload.ops.checking import check_part, match_part, refuse_overflow
from zeroload.ops.matching import OnMismatch, Pair, check_on_mismatch
from zeroload.ops.offers import Offer, Part
from zeroload.ops.sources.opening import open_sources
from zeroload.ranks.group import digest
from zeroload.transfer import derived, plan, shards
from zeroload.transfer.ends import Memory
from zeroload.transfer.plan import Move
from zeroload.transfer.tensors import LiveTensor, Piece


def load(
    model: nn.Module,
    source: Any,
    *,
    strict: bool = True,
    rename: Rename = None,
    include: Patterns = None,
    exclude: Patterns = None,
    on_mismatch: OnMismatch = "error",
    reset_optimizer: bool = False,
    tag: str | None = None,
    key: str | None = None,
    adapter: str | None = None,
    engine: Any = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
) -> LoadReport:
    """Load weights into a module or a DeepSpeed engine, fp32 masters included. Call it on every rank.

    `source` is a file, a folder, an index, a URL, a Hub id, a `Checkpoint`, a mapping of tensors (None on the ranks
    that lack it), another model, or a list of these in which later ones win. Names and shapes are checked first.
    A PEFT model takes a base checkpoint, the file of its active adapter (or of `adapter`), or both.
    """
    shared = {"strict": strict, "on_mismatch": on_mismatch, "reset_optimizer": reset_optimizer}
    with collective("load", model, engine, method, group, timeout, progress, **shared) as call:
        report, sources = LoadReport(), open_sources(call, source, key, tag)
        offer = Offer(call, sources, rename, Selection(include, exclude), Inbound(call.model, call.mover, adapter))
        load_into(call, offer, strict, on_mismatch, reset_optimizer, report)
    report.seconds = call.seconds
    return report


def load_into(
    call: Call, offer: Offer, strict: bool, on_mismatch: OnMismatch, reset_optimizer: bool, report: LoadReport
) -> list[Pair]:
    """Match, check and write the weights, and fill in the report. Returns what was loaded."""
    check_on_mismatch(on_mismatch)
    call.model.require_masters()
    partitions.require_releasable(call.model.engines)
    if call.group.verb != "from_pretrained":  # That has just built the model, and with its buffers.
        call.warn(report, *check_buffers(call.model))
    report.notes += offer.notes
    forms = optimizer_state.forms_of(call.model.buffers) if reset_optimizer else {}
    exchanged = next((source.exchanged_because for source in offer.sources if source.exchanged_because), None)
    loaded: list[Pair] = []
    moved: list[Move] = []
    has_other_state = False
    for part in offer.parts():
        matched = match_part(offer, part, on_mismatch, report)
        check_part(call, offer, part, matched, report, strict, on_mismatch, written=len(loaded))
        moves = _plan(call, matched.pairs)
        if not exchanged and any(map(shards.has_columns, moves)):
            exchanged = "the ranks traded the columns of tensor-parallel weights"
        if not exchanged and not all(plan.is_local(move, call.group.ranks) for move in moves):
            exchanged = "the source model's tensors are on other ranks"
        call.mover.progress.expect(sum(move.nbytes for move in moves))
        derived.carry_out(call.mover, moves, partial(call.move, writing=True))
        has_other_state |= _set_the_rest(call, offer, part)
        # Without the sources, which may be what hooks computed.
        loaded += [pair._replace(source=pair.source.outline()) for pair in matched.pairs]
        moved += [move._replace(source=pair.source) for move, pair in zip(moves, loaded[len(moved) :], strict=True)]
    if not (loaded or has_other_state or report.mismatched_keys):
        _refuse_nothing(offer, report)
    written = [pair.tensor for pair in loaded]
    _finish_partitions(call, written)
    refuse_overflow(call, moved, report)
    if forms:
        optimizer_state.reset(forms, {id(shard.tensor): tensor.names[0] for tensor, shard in call.model.held(written)})
        call.model.relink_state()

    report.tensors, report.bytes_read = len(loaded), call.mover.bytes_read
    report.method, report.reason = call.method_used(len(offer.hooked), exchanged, "every rank has the source")
    cast = [pair for pair in loaded if pair.source.dtype != pair.tensor.dtype]
    if rounded := sum(map(_is_rounded, cast)):
        advice = "" if call.model.buffers else " To keep every bit, load after deepspeed.initialize."
        report.notes.append(f"{rounded:,} parameters have no master of full precision and were rounded.{advice}")
    if reset_optimizer and not call.model.buffers:
        report.notes.append("reset_optimizer did nothing: no DeepSpeed engine has an optimizer for this model.")
    return loaded


def _refuse_nothing(offer: Offer, report: LoadReport) -> None:
    """`strict=False` forgives some names. If it had to forgive them all, this is another model's checkpoint."""
    if report.missing_keys and any(source.values for source in offer.sources):
        renamed = suggest_rename(dict.fromkeys(report.unexpected_keys), dict.fromkeys(report.missing_keys))
        raise MismatchError(
            f"No name in {offer.label} is one of those to load, so the model is unchanged. The source has "
            f"{shorten(name for source in offer.sources for name in source.values)}, and the model needs "
            f"{shorten(report.missing_keys)}. " + (f"Try rename={renamed!r}." if renamed else "Map them with rename=."),
            report,
        )


def _plan(call: Call, pairs: list[Pair]) -> list[Move]:
    moves = [
        Move(name, source, shards.target_of(tensor, attrgetter("pieces")), run) for name, source, tensor, run in pairs
    ]
    origins = {origin for pair in pairs if not _is_own_weight(pair) for origin in derived.origins(pair.source)}
    if in_memory := [memory for origin in origins for memory in shards.memories(origin)]:
        # A source that is the model's own memory could be overwritten before it is read, as when layers swap places.
        written = {_home(piece) for pair in pairs for shard in pair.tensor.shards for piece in shard.pieces}
        for source in (source for source in in_memory if _home(source.pieces[0]) in written):
            if (piece := source.pieces[0]).file:
                raise UnsupportedError("A model on NVMe can't be its own source. Save it, and load the file.")
            source.pieces = [piece._replace(memory=piece.memory.detach().clone())]
    # The last meeting before the first write, so any rank's refusal still leaves every rank's model unchanged.
    call.group.agree(names_to_load=digest([(pair.name, pair.source.dtype, pair.run.length) for pair in pairs]))
    return moves


def _home(piece: Piece) -> str | int:
    return piece.file or piece.memory.untyped_storage().data_ptr()


def _is_own_weight(pair: Pair) -> bool:
    if not isinstance(pair.source, Memory) or not (shard := pair.tensor.sole_shard):
        return False
    given, weight = pair.source.pieces[0], shard.weight
    if (given.memory.device, given.memory.dtype) != (weight.memory.device, weight.memory.dtype):
        return False
    return (given.file, given.start) == (weight.file, weight.start) and given.memory.is_set_to(weight.memory)


def _finish_partitions(call: Call, written: list[LiveTensor]) -> None:
    for _, shard in call.model.held(written):
        partitions.zero_padding(shard)
    stale = [tensor for tensor in written if partitions.has_secondary(tensor.tensor)]
    for batch in plan.batches(stale, lambda one: math.prod(one.shape) * dtypes.ITEMSIZE[one.dtype], plan.BATCH_BYTES):
        call.group.rendezvous(f"renewing the secondary partition of {batch[0].names[0]}")
        for _, shard in call.model.held(batch):
            partitions.renew_secondary(shard.tensor)


def _set_the_rest(call: Call, offer: Offer, part: Part) -> bool:
    """Whether there was any."""
    extra_state = part.extra_state(call.mover)
    for name, value in extra_state.items():
        offer.extra_state_owners[name].set_extra_state(value)
    for name, buffer in part.new_buffers.items():
        key = name.rpartition(".")[2]
        call.model.modules[name.removesuffix(key)]._buffers[key] = buffer
    return bool(extra_state or part.new_buffers)


def _is_rounded(pair: Pair) -> bool:
    most_exact = dtypes.from_torch(pair.tensor.shards[0].pieces[-1].memory.dtype)
    return pair.tensor.tensor.requires_grad and dtypes.rounds(pair.source.dtype, most_exact)
