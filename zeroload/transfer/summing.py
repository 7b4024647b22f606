"""Slices go between devices as sums of zero-filled windows, which all ranks see and each takes its own part of.

An all-to-all would send less. But NCCL connects every pair of ranks for it, even those with nothing to send, and
keeps hundreds of MB on the device for each peer. A sum uses the rings and trees that training has made already. Every
rank then receives all that is moved, as it does in each forward pass under ZeRO-3.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from zeroload.core import dtypes
from zeroload.core.runs import Placement
from zeroload.transfer import device, plan
from zeroload.transfer.plan import Move


class Held(NamedTuple):
    """One rank's part of a move at one end, and where it lies in that rank's buffer."""

    move: Move
    start: int


def lay_out(bucket: Sequence[Move], rank: int, sending: bool) -> tuple[list[Held], int]:
    """An entry for each move, end to end, and the bytes of them all."""
    held, start = [], 0
    for move in bucket:
        placement = move.source.placement if sending else move.target.placement
        if sending and placement.share is None:  # A sum is exact only if each byte has one sender.
            placement = Placement.on(placement.ranks[0])
        held.append(Held(move.part(placement.held_by(rank, move.run)), start))
        start += plan.aligned(held[-1].move.wire_bytes)
    return held, start


def trade(
    bucket: Sequence[Move],
    sends: Sequence[Held],
    outgoing: torch.Tensor,
    receives: Sequence[Held],
    incoming: torch.Tensor,
    window: torch.Tensor,
    add_up: Callable[[torch.Tensor], object],
) -> None:
    """Collective. It only starts work on the device, so no rank can fail between one sum and the next."""
    sizes = [plan.aligned(move.wire_bytes) for move in bucket]
    for batch in plan.batches(range(len(bucket)), sizes.__getitem__, len(window)):
        *starts, used = itertools.accumulate((sizes[at] for at in batch), initial=0)
        device.start_zeroing(window[:used])
        for at, start in zip(batch, starts, strict=True):
            if sends[at].move.run.length:
                device.start_copy(*_places(bucket[at], window[start:], sends[at], outgoing))
        add_up(window[:used])
        for at, start in zip(batch, starts, strict=True):
            if receives[at].move.run.length:
                device.start_copy(*_places(bucket[at], window[start:], receives[at], incoming)[::-1])


def _places(move: Move, whole: torch.Tensor, held: Held, buffer: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A rank's part among all the move's bytes, and in its own buffer."""
    skipped = (held.move.run.offset - move.run.offset) * dtypes.ITEMSIZE[move.wire_dtype]
    return whole.narrow(0, skipped, held.move.wire_bytes), buffer.narrow(0, held.start, held.move.wire_bytes)
