"""From the shards that each rank holds to tensors that every rank describes alike.

Most ranks hold the same as many others, so only one of each kind sends its description.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch

from zeroload.core.errors import RankError, UnsupportedError
from zeroload.core.runs import Placement, Run, as_ranks
from zeroload.models.tensors import LiveTensor, Part, Shard
from zeroload.ranks.group import RankGroup, digest, name_ranks, ranks_by_value
from zeroload.transfer.buffers import Piece

T = TypeVar("T")


class _PieceInfo(NamedTuple):
    placement: Placement | None
    """None if it is whole on every rank that has it."""
    dtype: torch.dtype


class _ShardInfo(NamedTuple):
    """A shard, without its memory."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    numel: int
    parts: tuple[Part, ...] | None
    weight: _PieceInfo
    updated: _PieceInfo | None
    has_master: bool
    requires_grad: bool | None
    """None for a buffer."""
    synchronized: bool
    is_own: bool
    """Whether it is no mistake that some ranks lack it."""


def variants(group: RankGroup, step: str, value: T) -> list[tuple[list[int], T]]:
    """Collective. Each distinct value, with the ranks that have it."""
    kinds = group.rendezvous(f"comparing {step}", digest(value), lambda notes: list(ranks_by_value(notes).values()))
    if len(kinds) == 1:
        return [(kinds[0], value)]
    sends = any(group.rank == ranks[0] for ranks in kinds)
    return group.rendezvous(
        f"sharing {step}", value if sends else None, lambda notes: [(r, notes[r[0]]) for r in kinds]
    )


def join(
    group: RankGroup, tensors: list[LiveTensor], is_own: Callable[[str], bool], where: torch.device
) -> list[LiveTensor]:
    """Collective. `tensors` have this rank's shards, and the result has all."""
    mine = {_record(tensor, shard, is_own(tensor.names[0])): shard for tensor in tensors for shard in tensor.shards}
    found = variants(group, "the model's layout", list(mine))
    holders: dict[_ShardInfo, list[int]] = defaultdict(list)
    for ranks, records in found:
        for record in records:
            holders[record] += ranks

    @functools.cache
    def empty(dtype: torch.dtype, requires_grad: bool | None = None) -> torch.Tensor:
        tensor = torch.empty(0, dtype=dtype, device=where)
        return tensor if requires_grad is None else torch.nn.Parameter(tensor, requires_grad)

    by_names: dict[tuple[str, ...], list[_ShardInfo]] = {
        names: [] for names in _in_order(records for _, records in found)
    }
    for record in holders:
        by_names[record.names].append(record)
    joined = []
    for records in by_names.values():
        _check(group, records, holders)
        shards = [_shard(record, sorted(holders[record]), mine.get(record), empty) for record in records]
        tensor = next((mine[record].tensor for record in records if record in mine), shards[0].tensor)
        first = records[0]
        joined.append(LiveTensor(list(first.names), first.shape, shards, tensor, first.synchronized))
        joined[-1].is_everywhere = bool(joined[-1].sole_shard) and shards[0].weight.placement.ranks == group.ranks
    return joined


def _record(tensor: LiveTensor, shard: Shard, is_own: bool) -> _ShardInfo:
    def copy(piece: Piece) -> _PieceInfo:
        return _PieceInfo(piece.placement if piece.placement.share else None, piece.memory.dtype)

    requires_grad = shard.tensor.requires_grad if tensor.is_parameter else None
    copies = copy(shard.weight), shard.updated and copy(shard.updated)
    return _ShardInfo(
        tuple(tensor.names),
        tensor.shape,
        shard.numel,
        shard.parts,
        *copies,
        shard.has_master,
        requires_grad,
        tensor.synchronized,
        is_own,
    )


def _shard(record: _ShardInfo, ranks: list[int], own: Shard | None, empty: Callable[..., torch.Tensor]) -> Shard:
    def piece(copy: _PieceInfo, held: Piece | None) -> Piece:
        placement = copy.placement or Placement(as_ranks(ranks))
        return held._replace(placement=placement) if held else Piece(placement, Run(0, 0), empty(copy.dtype))

    weight = piece(record.weight, own and own.weight)
    updated = record.updated and piece(record.updated, own and own.updated)
    tensor = own.tensor if own else empty(record.weight.dtype, record.requires_grad)
    return Shard(tensor, record.numel, record.parts, weight, updated, record.has_master)


def _in_order(lists: Iterable[list[_ShardInfo]]) -> list[tuple[str, ...]]:
    """Merge the ranks' orders: what a rank adds goes just before the next tensor that all ranks have."""
    order: list[tuple[str, ...]] = []
    for records in lists:
        known, before = set(order), {}
        waiting: list[tuple[str, ...]] = []
        for names, is_own in {record.names: record.is_own for record in records}.items():
            if names not in known:
                waiting.append(names)
            elif not is_own:
                before[names], waiting = waiting, []
        order = [one for names in order for one in (*before.get(names, ()), names)] + waiting
    return order


def _check(group: RankGroup, records: list[_ShardInfo], holders: dict[_ShardInfo, list[int]]) -> None:
    first = records[0]
    name, ranks = first.names[0], {rank for record in records for rank in holders[record]}
    problem = None
    if len({(record.shape, record.weight.dtype, record.synchronized) for record in records}) > 1:
        problem = f"{name} has different shapes or types"
    elif len(ranks) < group.size and not first.is_own:
        problem = f"only {name_ranks(sorted(ranks))} have {name}"
    for record in records:
        for copy in (record.weight, record.updated):
            if copy and copy.placement and sorted(copy.placement.ranks) != sorted(holders[record]):
                problem = f"{name_ranks(sorted(copy.placement.ranks))} share {name}, and describe it differently"
    if problem:
        raise RankError(
            f"The ranks disagree on the model: {problem}. Every rank must call {group.verb}() with its own."
        )
    parts = {part.whole for record in records for part in record.parts or ()}
    if first.parts is not None and (held := sum(part.numel for part in parts)) != math.prod(first.shape):
        raise UnsupportedError(
            f"The shards of {name} hold {held:,} elements, and its shape is {list(first.shape)}. "
            "zeroload doesn't know this layout, and has changed nothing."
        )
