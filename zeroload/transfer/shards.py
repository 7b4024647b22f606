"""Live tensors as the ends of moves, and how the move of one that lies in several shards becomes plain moves.

A part that is one run of the whole tensor is moved as that run. Columns would be thin reads and writes, so they only
ever go from memory to memory: a block of the tensor is spread evenly over the ranks, each of which reads or writes one
run of it, and they trade the columns. That adds `BATCH_BYTES` to a rank's memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from zeroload.core import dtypes
from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Placement, Run, Strided
from zeroload.transfer import plan
from zeroload.transfer.ends import Memory, Source, Target
from zeroload.transfer.parts import Shifted
from zeroload.transfer.plan import Move
from zeroload.transfer.tensors import LiveTensor, Part, Piece, Shard

if TYPE_CHECKING:
    from zeroload.transfer.mover import Mover
    from zeroload.transfer.staging import Staging

_NOWHERE = Placement(range(0))


class Sharded(Source, Target):
    """`wrap` turns the memory of a part into the target that is to get its values."""

    def __init__(
        self, tensor: LiveTensor, parts: Sequence[tuple[Part, Memory]], wrap: Callable[[Memory], Target] | None = None
    ) -> None:
        super().__init__(tensor.shape, parts[0][1].dtype, _NOWHERE)
        self.parts = sorted(parts, key=lambda one: one[0].whole)
        self.itemsize = max(memory.itemsize for _, memory in parts)
        self.has_columns = any(part.has_columns for part, _ in parts)
        self.device = tensor.tensor.device
        self._wrap = wrap
        self._targets: list[Target] = []

    @property
    def overflowed(self) -> bool:  # type: ignore[override]
        return any(target.overflowed for target in self._targets)

    def target(self, memory: Memory) -> Target:
        self._targets.append(self._wrap(memory) if self._wrap else memory)
        return self._targets[-1]

    def get(self, run: Run, space: Callable[[], torch.Tensor]) -> torch.Tensor:
        raise UnsupportedError(
            "The model ties two tensors that the source model has apart and splits between ranks, so they can't be "
            "compared. Exclude one of the names."
        )

    def put(self, run: Run, values: torch.Tensor, staging: Staging) -> None:
        raise LookupError("a tensor in shards is written part by part")


def target_of(
    tensor: LiveTensor, pieces: Callable[[Shard], list[Piece]], wrap: Callable[[Memory], Target] | None = None
) -> Target:
    """These pieces of every shard, replicas included."""
    if whole := tensor.sole_shard:
        memory = Memory(tensor.shape, pieces(whole))
        return wrap(memory) if wrap else memory
    held = [(shard, Memory(tensor.shape, found)) for shard in tensor.shards if (found := pieces(shard))]
    return Sharded(tensor, [(part, memory) for shard, memory in held for part in tensor.parts_of(shard)], wrap)


def source_of(tensor: LiveTensor, pieces: Callable[[Shard], list[Piece]]) -> Source:
    """The last of these pieces, of as many shards as make one whole tensor."""
    parts: dict[Strided, tuple[Part, Memory]] = {}
    for shard, one in ((shard, found[-1]) for shard in tensor.shards if (found := pieces(shard))):
        placement = one.placement
        if not tensor.synchronized:
            placement = Placement.on(placement.ranks[0])
        elif placement.share is None and not tensor.is_everywhere:  # Replicas share out the sending.
            placement = Placement.even(placement.ranks, shard.numel)
        memory = Memory(tensor.shape, [one._replace(placement=placement) if placement is not one.placement else one])
        if shard.parts is None:
            return memory
        parts |= {part.whole: (part, memory) for part in shard.parts if part.whole not in parts}
    return Sharded(tensor, list(parts.values()))


def reading(tensor: LiveTensor, exact: bool = False) -> Source:
    """What forward sees, and if `exact`, with the bits that a master adds to it."""
    masters = [shard.master for shard in tensor.shards if shard.numel]
    if not (exact and all(one and dtypes.rounds(dtypes.from_torch(one.memory.dtype), tensor.dtype) for one in masters)):
        return source_of(tensor, lambda shard: [shard.weight])
    return source_of(tensor, lambda one: [one.master._replace(weight=one.weight) if one.master else one.weight])


def memories(source: Source) -> list[Memory]:
    if isinstance(source, Sharded):
        return [memory for _, memory in source.parts]
    return [source] if isinstance(source, Memory) else []


def has_columns(move: Move) -> bool:
    return any(isinstance(end, Sharded) and end.has_columns for end in (move.source, _unshifted(move.target)[0]))


def relay(mover: Mover, moves: list[Move], move: Callable[[list[Move]], None]) -> None:
    """Collective. Hand `move` the same moves in order, between ends that each have one placement."""
    size = mover.group.size
    for columns, group in itertools.groupby(moves, has_columns):
        if not columns:
            move(_plain(mover, group))
            continue
        blocks = (
            one.part(run)
            for one in group
            for run in one.run.chunks(plan.BATCH_BYTES // dtypes.ITEMSIZE[one.source.dtype] * size)
        )
        for batch in plan.batches(blocks, lambda block: block.nbytes // size, plan.BATCH_BYTES):
            _through_blocks(mover, batch, move)


def _through_blocks(mover: Mover, batch: list[Move], move: Callable[[list[Move]], None]) -> None:
    blocks = []
    for one in batch:
        ends = (one.source, _unshifted(one.target)[0])
        placement = Placement.even(mover.group.ranks, one.run.length).shifted(-one.run.offset)
        mine = placement.held_by(mover.group.rank, one.run)
        where = next(end.device for end in ends if isinstance(end, Sharded))
        memory = torch.empty(mine.length, dtype=dtypes.to_torch(one.source.dtype), device=where)
        blocks.append(Memory(one.source.shape, [Piece(placement, mine, memory)]))
    mover.watch(block.pieces[0].memory for block in blocks)
    mover.move(_plain(mover, (one._replace(target=block) for one, block in zip(batch, blocks, strict=True))))
    move(_plain(mover, (one._replace(source=block) for one, block in zip(batch, blocks, strict=True))))


def _plain(mover: Mover, moves: Iterator[Move]) -> list[Move]:
    plain = []
    for move in (part for whole in moves for read in _from_parts(whole) for part in _into_parts(read)):
        ranks = move.target.placement.ranks
        is_replicated = move.target.placement.share is None and 1 < len(ranks) < mover.group.size
        if is_replicated and not plan.is_local(move, mover.group.ranks):
            move = move._replace(target=_Broadcast(move.target, mover.everyone, mover.group.rank in ranks))
        plain.append(move)
    return plain


def _from_parts(move: Move) -> Iterator[Move]:
    if not isinstance(move.source, Sharded):
        yield move
        return
    for part, memory in move.source.parts:
        if not (run := part.whole.inside(move.run)).length:
            continue
        if part.has_columns:
            assert isinstance(move.target, Memory)
            yield Move(move.name, _picked(memory, part.own), _picked(move.target, part.whole), run)
        else:
            at = part.whole.offset
            yield move._replace(source=_picked(memory, part.own, at), run=Run(at + run.offset, run.length))


def _into_parts(move: Move) -> Iterator[Move]:
    target, by = _unshifted(move.target)
    if not isinstance(target, Sharded):
        yield move
        return
    for part, memory in target.parts:
        whole = part.whole._replace(offset=part.whole.offset - by)
        if not (run := whole.inside(move.run)).length:
            continue
        if part.has_columns:
            assert isinstance(move.source, Memory)
            yield Move(move.name, _picked(move.source, whole), target.target(_picked(memory, part.own)), run)
        else:
            at = whole.offset
            into = target.target(_picked(memory, part.own, at))
            yield move._replace(target=into, run=Run(at + run.offset, run.length))


def _picked(memory: Memory, elements: Strided, at: int = 0) -> Memory:
    return Memory(memory.shape, [piece.picked(elements, at) for piece in memory.pieces])


def _unshifted(target: Target) -> tuple[Target, int]:
    by = 0
    while isinstance(target, Shifted):
        by += target.by
        target = target.target
    return target, by


class _Broadcast(Shifted):
    """A target of which some ranks each need the whole. A copy for each would fill the sender's memory."""

    def __init__(self, target: Target, everyone: Placement, is_mine: bool) -> None:
        super().__init__(target, 0)
        self.placement, self._is_mine = everyone, is_mine

    def landing(self, run: Run, dtype: torch.dtype) -> torch.Tensor | None:
        return None

    def sole_landing(self, run: Run, dtype: str) -> memoryview | None:
        return None

    def put(self, run: Run, values: torch.Tensor, staging: Staging) -> None:
        if self._is_mine:
            self.target.put(run, values, staging)
