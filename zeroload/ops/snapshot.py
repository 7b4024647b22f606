"""A copy in host memory of this rank's share of a save, from which another thread writes it.

It is taken by ordinary moves, so casts, hooks and merges are all done when it is complete. Its memory is kept for the
next one: new pages cost more than the copy, and pinning them far more.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from zeroload.core import dtypes
from zeroload.ops.call import Call
from zeroload.ops.drafting import Prepared
from zeroload.transfer import device
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.tensors import Tensor

# A cache line, so that every copy runs at full speed.
_ALIGNMENT = 64

_blocks: dict[bool, list[torch.Tensor]] = {}
"""By whether they are pinned. Only one kind is kept."""


def take_snapshot(call: Call, save: Prepared) -> Prepared:
    """Collective. The same save, from copies. It overwrites the last snapshot."""
    entries, places = save.layout.entries, [tensor.shared_out(call.group.ranks) for tensor in save.tensors]
    runs = [place.held_by(call.group.rank, tensor.whole) for tensor, place in zip(save.tensors, places, strict=True)]
    sizes = [run.length * dtypes.ITEMSIZE[entry.dtype] for entry, run in zip(entries, runs, strict=True)]
    memories = _host_memory(sizes, pinned=bool(device.accelerators(call.model.memories())))
    copies = [
        Tensor.of(entry.shape, Buffer([Piece(place, run, memory.view(dtypes.to_torch(entry.dtype)))]), place)
        for entry, place, run, memory in zip(entries, places, runs, memories, strict=True)
    ]
    call.executor.progress.expect(sum(tensor.nbytes for tensor in save.tensors))
    save.fill(call.move, dict(enumerate(copies)))
    return replace(save, tensors=copies)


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
