"""The gather method: the same moves, with partitions replaced by DeepSpeed's gathered copies, a batch at a time.

Masters have no gathered copy, so they are read and written in place as ever. So are partitions on NVMe, of which
DeepSpeed can gather only a few at once, and those that only some of the ranks share.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch

from zeroload.models.deepspeed import partitions
from zeroload.transfer import plan
from zeroload.transfer.ends import Memory
from zeroload.transfer.mover import Mover
from zeroload.transfer.plan import Move
from zeroload.transfer.tensors import Piece

End = TypeVar("End")


def move_gathered(mover: Mover, moves: Sequence[Move], writing: bool) -> None:
    """Collective. The model is the moves' target if `writing`, else their source."""
    for batch in plan.batches(moves, lambda move: move.source.nbytes, plan.BATCH_BYTES):
        ends = [move.target if writing else move.source for move in batch]
        parameters = [_parameter(end, mover) for end in ends]
        mover.group.rendezvous(f"gathering {batch[0].name}")
        with partitions.gathered([p for p in parameters if p is not None], writing), mover.group.together():
            mover.synchronize()
            if writing:
                whole = [move._replace(target=_whole(move.target, mover)) for move in batch]
            else:
                whole = [move._replace(source=_whole(move.source, mover)) for move in batch]
            mover.move(whole)
            for move, gathered in zip(batch, whole, strict=True):
                move.target.overflowed = gathered.target.overflowed
            mover.group.rendezvous(f"releasing {batch[0].name}")


def _parameter(end: object, mover: Mover) -> torch.Tensor | None:
    if not isinstance(end, Memory) or not end.whole.length:
        return None
    piece = end.pieces[0]
    return piece.partition_of if piece.placement.ranks == mover.group.ranks and not piece.file else None


def _whole(end: End, mover: Mover) -> End | Memory:
    if not isinstance(end, Memory) or (parameter := _parameter(end, mover)) is None:
        return end
    return Memory(end.shape, [Piece(mover.everyone, end.whole, parameter), *end.pieces[1:]])
