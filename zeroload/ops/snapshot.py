"""A copy in host memory of this rank's share of a save, from which another thread writes it.

It is taken by ordinary moves, so casts, hooks and merges are all done when it is complete. Its memory is kept for the
next one: new pages cost more than the copy, and pinning them far more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from zeroload.core import dtypes
from zeroload.models.state import Exported, ModelState
from zeroload.ops.call import Call
from zeroload.ranks.background import BackgroundGroup
from zeroload.transfer import device, plan
from zeroload.transfer.ends import Memory, Target
from zeroload.transfer.mover import Mover
from zeroload.transfer.plan import Move
from zeroload.transfer.tensors import Piece

# A cache line, so that every copy runs at full speed.
_ALIGNMENT = 64

_blocks: dict[bool, list[torch.Tensor]] = {}
"""By whether they are pinned. Only one kind is kept."""


class Snapshot:
    """Making one is collective, and overwrites the last. It then stands in for the export."""

    def __init__(self, call: Call, export: ModelState, tensors: Sequence[Exported]) -> None:
        places = [call.mover.shared_out(tensor.source) for tensor in tensors]
        runs = [place.held_by(call.group.rank, t.source.whole) for t, place in zip(tensors, places, strict=True)]
        sizes = [run.length * dtypes.ITEMSIZE[t.dtype] for t, run in zip(tensors, runs, strict=True)]
        memories = _host_memory(sizes, pinned=bool(device.accelerators(call.model.memories())))
        copies = [
            Memory(tensor.source.shape, [Piece(place, run, memory.view(dtypes.to_torch(tensor.dtype)))])
            for tensor, place, run, memory in zip(tensors, places, runs, memories, strict=True)
        ]
        call.mover.progress.expect(sum(tensor.source.nbytes for tensor in tensors))
        export.move(list(zip(tensors, copies, strict=True)), partial(call.move, writing=False))
        self.tensors = [replace(tensor, source=copy) for tensor, copy in zip(tensors, copies, strict=True)]
        self.group = BackgroundGroup(call.group)

    def move(self, pairs: Sequence[tuple[Exported, Target]], carry_out: Callable[[list[Move]], None]) -> None:
        """Collective, in the background."""
        moves = [Move(tensor.names[0], tensor.source, target, tensor.source.whole) for tensor, target in pairs]
        if not all(plan.is_local(move, self.group.ranks) for move in moves):
            self.group.connect()
        carry_out(moves)


class HostMover(Mover):
    """For the background's gloo group, whatever the training group is."""

    def _new_wire(self, nbytes: int) -> torch.Tensor:
        return device.host_buffer(nbytes, pinned=False)


def pack(sizes: Sequence[int], blocks: Sequence[int]) -> tuple[list[tuple[int, int]], list[int]]:
    """Each item's block and start, and the sizes of the blocks that must be added.

    These are powers of two, since torch rounds pinned memory up to one: a single buffer could waste as much again.
    """
    blocks, known = list(blocks), len(blocks)
    padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    used, left, places = [0] * known, sum(padded), [(0, 0)] * len(sizes)
    for item in sorted(range(len(sizes)), key=padded.__getitem__, reverse=True):
        size = padded[item]
        block = next((at for at, taken in enumerate(used) if taken + size <= blocks[at]), len(blocks))
        if block == len(blocks):
            blocks.append(max(1 << (size - 1).bit_length(), 1 << left.bit_length() >> 1, _ALIGNMENT))
            used.append(0)
        places[item] = block, used[block]
        used[block] += size
        left -= size
    return places, blocks[known:]


def _host_memory(sizes: Sequence[int], pinned: bool) -> list[torch.Tensor]:
    _blocks.pop(not pinned, None)
    blocks = _blocks.setdefault(pinned, [])
    places, added = pack(sizes, [len(block) for block in blocks])
    with torch.inference_mode(False):  # Or no later save outside that mode could write to them.
        blocks += [device.host_buffer(size, pinned) for size in added]
    return [blocks[block][start : start + size] for size, (block, start) in zip(sizes, places, strict=True)]
