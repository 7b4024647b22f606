"""`load` and `verify`: from a source to the model, to write it or to compare it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from zeroload.core import dtypes
from zeroload.core.errors import MismatchError, UnsupportedError, shorten
from zeroload.core.names import Patterns, Rename, suggest_rename
from zeroload.core.patching import without_collections
from zeroload.core.reports import Diff, LoadReport
from zeroload.formats import plain
from zeroload.models.deepspeed import optimizer_state
from zeroload.models.shadow import Model, Shadow
from zeroload.models.tensors import all_copies, weight_alone
from zeroload.models.unwritten import check_buffers
from zeroload.ops.call import Call, collective
from zeroload.ops.matching import (
    Checks,
    Pair,
    check_batch,
    match_batch,
    refuse_damage,
    refuse_overflow,
    without_adapter,
)
from zeroload.ops.sources.opening import open_sources
from zeroload.ops.sources.state import Batch, LoadOptions, OnMismatch, SourceState
from zeroload.ranks.group import digest
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.memory import as_stored, is_dtensor
from zeroload.transfer.tensors import Move


def load(
    model: Model,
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
    variant: str | None = None,
    adapter: str | None = None,
    engine: Any = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
) -> LoadReport:
    """Load weights into a module or a DeepSpeed engine, fp32 masters included. Call it on every rank.

    Names and shapes are checked before anything is written.

    Args:
        model: A DeepSpeed engine, or any module: partitioned or not, and before or after `deepspeed.initialize`.
            An FSDP2 model may be on the meta device. It may also be an `Average`, and so may the source.
        source: A file, a folder, an index, a URL, a Hub id, a `Checkpoint`, a mapping of tensors or another model.
            In a list of these, later ones win. Ranks that lack it may pass None.
            A PEFT model takes a base checkpoint, an adapter's file, or both.
        strict: Whether a name that only the model or only the source has is an error.
        rename: `{old_prefix: new_prefix}` or a function, from the source's names to the model's. None drops a name.
        include: Modules' names or glob patterns. Only the model's names that match are loaded.
        exclude: The same, for names to leave out.
        on_mismatch: What happens to a tensor of another shape: "error", "skip", or "resize", which loads the leading
            rows that both have. `{glob: policy}` decides by name.
        reset_optimizer: Whether the loaded parameters also lose their optimizer state.
        tag: One save of a run, in place of its latest.
        key: One dict of a nested pickle, such as "ema".
        variant: Picks a folder's files by their variant, as "fp16" does model.fp16.safetensors.
        adapter: The PEFT adapter that an adapter's file goes into, in place of the active one.
        engine: The engine, where `model` is only a part of its module and the stage is below 3.
        method: How bytes move: "auto", "direct", "exchange" or "gather".
        group: The process group whose ranks call, if it is not the world.
        timeout: How many seconds to wait for a rank that makes no progress.
        progress: True shows a bar on rank 0, False shows none, and None shows one if the call takes long.

    Returns:
        What was loaded, and how. It unpacks as `missing, unexpected`, like the result of `load_state_dict`.

    Raises:
        MismatchError: The source doesn't fit the model.
        CheckpointError: The source is absent, hollow or damaged.
        RankError: The ranks disagree, or some did not call.
        UnsupportedError: zeroload can't be sure of the right result for this model.
    """
    options = LoadOptions(strict, rename, include, exclude, on_mismatch, reset_optimizer, adapter)
    with collective("load", model, engine, method, group, timeout, progress, fills=True, **options.shared()) as call:
        report, incoming = LoadReport(), SourceState(call, open_sources(call, source, key, tag, variant), options)
        call.warn(report, *check_buffers(call.model, bool(call.unfilled)))
        load_into(call, incoming, report)
    if isinstance(model, Shadow):
        stated = [one.facts.updates for one in incoming.sources if one.facts.updates is not None]
        model.updates = stated[-1] if stated else model.updates
    report.seconds = call.seconds
    return report


def verify(
    model: Model,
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
    variant: str | None = None,
    adapter: str | None = None,
    engine: Any = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
) -> Diff:
    """Compare what forward sees with what `load` would put there, given the same arguments. Call it on every rank.

    It takes the arguments of [`load`][zeroload.load], and changes nothing.

    Returns:
        The names that differ. It is true if there are none.
    """
    options = LoadOptions(strict, rename, include, exclude, on_mismatch, reset_optimizer, adapter)
    with collective("verify", model, engine, method, group, timeout, progress, strict=strict) as call:
        incoming = SourceState(call, open_sources(call, source, key, tag, variant), options)
        report, different, incoming.becomes_the_models = LoadReport(), set(), False
        for batch in incoming.batches():
            matched = match_batch(incoming, batch, report)
            refuse_damage(incoming, matched, "")
            checks = Checks(call.executor)
            for name, stored, tensor, run in [*matched.pairs, *(twin for _, twin in matched.twins)]:
                checks.is_held(name, stored, run, tensor)
            call.group.agree(names_to_compare=digest([pair.name for pair in matched.pairs]))
            call.executor.progress.expect(sum(pair.source.nbytes for pair in matched.pairs))
            different |= checks.failed(counted=True)
            different |= {*matched.problems, *batch.new_buffers, *_changed_extra_state(call, incoming, batch)}
    names_fit = not strict or not (report.missing_keys or report.unexpected_keys)
    return Diff(names_fit and not different, sorted(different), report.missing_keys, report.unexpected_keys)


def load_into(
    call: Call,
    incoming: SourceState,
    report: LoadReport,
    rounds: Callable[[list[Pair], list[Move]], list[list[Move]]] = lambda _, moves: [moves],
) -> list[Pair]:
    """With both ends described: match, plan, agree, move, agree. It fills in the report, and lists what was loaded.

    `rounds` may turn the moves into others, which are made one list after another.
    """
    call.model.require_writable()
    if reset_optimizer := incoming.options.reset_optimizer:
        call.model.require_own_weights("reset_optimizer")
    schemas = optimizer_state.schemas_for_reset(call.model.deepspeed.flat_groups) if reset_optimizer else {}
    report.notes += incoming.notes
    loaded: list[Pair] = []
    overflowed, has_other_state = set[str](), False
    for batch in incoming.batches():
        matched = match_batch(incoming, batch, report)
        check_batch(call, incoming, batch, matched, report, written=len(loaded))
        if not incoming.hooked:  # Then this is the only batch.
            _require_filled(call, matched.pairs, incoming.label, report)
        moves = _moves(call, matched.pairs)
        planned = rounds(matched.pairs, moves)
        # The last rendezvous before the first write, so any rank's refusal still leaves every rank's model unchanged.
        call.group.agree(names_to_load=digest([f"{move.name} {move.source.dtype} {move.run.length}" for move in moves]))
        for some in planned:
            overflowed |= call.move(some, writing=True)
        # An Average has only tensors of its own.
        has_other_state |= not call.model.is_shadow and _set_the_rest(call, incoming, batch)
        # What hooks computed must not be kept.
        loaded += [pair._replace(source=pair.source.outline()) if incoming.hooked else pair for pair in matched.pairs]
    if not (loaded or has_other_state or report.mismatched_keys):
        _refuse_nothing(incoming, report)
    _require_filled(call, loaded, incoming.label, report)
    report.notes += call.executor.finish_checks()
    call.unfilled.clear()
    incoming.view.remember(incoming.selection)
    written = [pair.tensor for pair in loaded]
    call.model.after_write(call.group, written)
    refuse_overflow(overflowed, report)
    if schemas:
        optimizer_state.reset(
            schemas, {id(shard.tensor): tensor.names[0] for tensor, shard in call.model.held(written)}
        )
        call.model.deepspeed.relink_state()
    _fill_in(report, call, loaded, len(incoming.hooked), reset_optimizer)
    return loaded


def _fill_in(report: LoadReport, call: Call, loaded: list[Pair], hooked: int, reset_optimizer: bool) -> None:
    call.note_exchange("the source model's tensors are on other ranks" if call.executor.has_exchanged else None)
    report.tensors, report.bytes_read = len(loaded), call.executor.bytes_read
    report.method, report.reason = call.method_used(hooked, "every rank has the source")
    has_optimizer = bool(call.model.deepspeed.flat_groups)
    if rounded := sum(_is_rounded(pair) for pair in loaded if pair.source.dtype != pair.tensor.dtype):
        advice = (
            ""
            if has_optimizer or any(is_dtensor(pair.tensor.tensor) for pair in loaded)
            else " To keep every bit, load after deepspeed.initialize."
        )
        report.notes.append(f"{rounded:,} parameters have no master of full precision and were rounded.{advice}")
    if reset_optimizer and not has_optimizer:
        report.notes.append("reset_optimizer did nothing: no DeepSpeed engine has an optimizer for this model.")


def _require_filled(call: Call, loaded: list[Pair], label: str, report: LoadReport) -> None:
    whole = {pair.tensor for pair in loaded if pair.run.length == math.prod(pair.tensor.shape)} if call.unfilled else ()
    if left := [one.names[0] for one in call.model.tensors if id(one.tensor) in call.unfilled and one not in whole]:
        raise MismatchError(
            f"The model is on the meta device, and {label} doesn't give all of {shorten(left)}, which would hold "
            "garbage. It stays there. Add a source with the rest, as in [base, this one], or give those values first.",
            report,
        )


def _refuse_nothing(incoming: SourceState, report: LoadReport) -> None:
    """`strict=False` forgives some names. If it had to forgive them all, this is another model's checkpoint."""
    if report.missing_keys and (
        names := [name for one in incoming.sources for name in (*one.tensors, *one.extra_state)]
    ):
        renamed = suggest_rename(dict.fromkeys(report.unexpected_keys), dict.fromkeys(report.missing_keys))
        advice = f"Try rename={renamed!r}." if renamed else "Map them with rename=."
        raise MismatchError(
            f"No name in {incoming.label} is one of those to load, so the model is unchanged. The source has "
            f"{shorten(names)}, and the model needs "
            f"{shorten(report.missing_keys)}. {without_adapter(report.missing_keys, names) or advice}",
            report,
        )


@without_collections()
def _moves(call: Call, pairs: list[Pair]) -> list[Move]:
    moves = [move for pair in pairs for move in _moves_of(call, pair)]
    call.executor.progress.expect(sum(move.nbytes for move in moves))
    if any(move.has_columns for move in moves):
        call.note_exchange("the ranks traded the columns of tensor-parallel weights")
    live = {pair.name for pair in pairs if not pair.source.is_stored and not _is_own_weight(pair)}
    origins = {origin for move in moves if move.name in live for origin in move.source.origins()}
    if in_memory := [origin for origin in origins if isinstance(origin, Buffer)]:
        # A source that is the model's own memory could be overwritten before it is read, as when layers swap places.
        written = {_home(piece) for pair in pairs for shard in pair.tensor.shards for piece in shard.pieces}
        copies: dict[torch.Tensor, torch.Tensor] = {}
        for source in (source for source in in_memory if _home(source.pieces[0]) in written):
            if (piece := source.pieces[0]).file:
                raise UnsupportedError("A model on NVMe can't be its own source. Save it, and load the file.")
            if piece.memory not in copies:  # The parts of a split tensor share theirs.
                copies[piece.memory] = piece.memory.detach().clone()
            source.pieces = [piece._replace(memory=copies[piece.memory])]
    return moves


def _moves_of(call: Call, pair: Pair) -> list[Move]:
    name, source, tensor, run = pair
    twin = None if tensor.is_everywhere else call.live_sources.get(source)
    if twin and twin.synchronized and twin.shape == tensor.shape:
        return twin.moves_to(tensor, name, weight_alone, all_copies)
    return [Move(name, source, tensor.target(), run)]


def _home(piece: Piece) -> str | int:
    return piece.file or piece.memory.untyped_storage().data_ptr()


def _is_own_weight(pair: Pair) -> bool:
    shard, regions = pair.tensor.sole_shard, pair.source.regions
    if not shard or len(regions) != 1 or not isinstance(data := regions[0].data, Buffer) or regions[0].at:
        return False
    given, weight = data.pieces[0], shard.weight
    if (given.memory.device, given.memory.dtype) != (weight.memory.device, weight.memory.dtype):
        return False
    return (given.file, given.start) == (weight.file, weight.start) and given.memory.is_set_to(weight.memory)


def _set_the_rest(call: Call, incoming: SourceState, batch: Batch) -> bool:
    """Whether there was any."""
    extra_state = batch.extra_state(call.executor)
    for name, value in extra_state.items():
        incoming.extra_state_owners[name].set_extra_state(value)
    for name, buffer in batch.new_buffers.items():
        key = name.rpartition(".")[2]
        call.model.modules[name.removesuffix(key)]._buffers[key] = buffer
    return bool(extra_state or batch.new_buffers)


def _is_rounded(pair: Pair) -> bool:
    most_exact = dtypes.from_torch(pair.tensor.shards[0].pieces[-1].memory.dtype)
    return pair.tensor.tensor.requires_grad and dtypes.rounds(pair.source.dtype, most_exact)


def _changed_extra_state(call: Call, incoming: SourceState, batch: Batch) -> set[str]:
    def comparable(value: Any) -> Any:
        try:
            return plain.comparable(plain.freeze(value, as_stored))
        except plain.NotPlain:
            return value

    given = batch.extra_state(call.executor)
    changed = [
        n for n, v in given.items() if comparable(v) != comparable(incoming.extra_state_owners[n].get_extra_state())
    ]
    return set(call.group.share("comparing extra state", changed)) if given else set()
